"""`sparsa.hf.from_pretrained`. transformers does the loading, through the interface that it offers to quantizers."""

import functools
import os
import re
from typing import Any

import torch
from torch import nn

from sparsa.hf.registration import register
from sparsa.nn import pattern_format
from sparsa.nn.dense import as_out_by_in, dense_types
from sparsa.nn.linear import SparseLinear
from sparsa.nn.patterned import PATTERN_KEY
from sparsa.nn.pretrained import is_marker

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class _Saved(nn.Module):
    """Stands in for a dense layer while the loader fills in a sparse one's tensors."""

    def __init__(self, dense: Any, values: list[int], pattern: list[int]) -> None:
        super().__init__()
        self.values, self.bias = nn.Parameter(dense.weight.new_empty(values)), dense.bias
        self._extra_state = dense.weight.new_empty(pattern, dtype=torch.int32)
        self.weight = torch.empty(0, 0, device="cpu")  # A parent's initialiser may write to it.
        self.shape, self.was_transposed = as_out_by_in(dense, dense.weight).shape, not isinstance(dense, nn.Linear)

    def get_extra_state(self) -> torch.Tensor:
        return self._extra_state

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._extra_state = state

    def layer(self, name: str) -> SparseLinear:
        state = self.state_dict()
        try:
            pattern = pattern_format.decode(state[PATTERN_KEY])
            layer = SparseLinear(self.shape[1], self.shape[0], pattern, self.bias is not None, "meta")
            layer.load_state_dict(state, assign=True)
        except ValueError as error:
            raise ValueError(f"cannot load the sparse layer {name!r}: {error}") from None
        layer._was_transposed = self.was_transposed
        return layer.eval()


def _stand_in(model: Any, files: list[str]) -> None:
    from safetensors import safe_open
    from transformers.conversion_mapping import get_model_conversion_mapping

    shapes, marked, modules = {}, set(), dict(model.named_modules())
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                shapes[key] = file.get_slice(key).get_shape()
                if shapes[key] == [1] and key.endswith(".weight") and is_marker(file.get_tensor(key)):
                    marked.add(key.removesuffix(".weight"))
    valued = {key.removesuffix(".values") for key in shapes if key.endswith(".values")}
    whole = {name for name in valued if f"{name}.{PATTERN_KEY}" in shapes}
    if marked - whole:
        raise ValueError(f"the checkpoint lacks the values or the pattern of {sorted(marked - whole)}")
    for saved in sorted(whole):
        key = f"{saved}.values"
        for renaming in () if saved in modules else get_model_conversion_mapping(model):  # as sparsa 0.1 saved them
            key = renaming.rename_source_key(key)[0]
        if not isinstance(dense := modules.get(name := key.removesuffix(".values")), dense_types()):
            raise ValueError(
                f"the checkpoint has a sparse layer {saved!r}, which {type(model).__name__} has no place for"
            )
        model.set_submodule(name, _Saved(dense, shapes[f"{saved}.values"], shapes[f"{saved}.{PATTERN_KEY}"]))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, rf"^{re.escape(name)}\.weight$"}


@functools.cache
def _loader_config() -> Any:
    from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin

    @register_quantization_config("sparsa")
    class Config(QuantizationConfigMixin):
        def __init__(self) -> None:
            self.quant_method = "sparsa"

    @register_quantizer("sparsa")
    class Loader(HfQuantizer):
        is_trainable = True

        def is_serializable(self) -> bool:
            return True

        def preprocess_model(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
            _stand_in(model, checkpoint_files)
            self.shapes = {name: x.shape for name, x in model.named_parameters()}

        def postprocess_model(self, model: Any, **_: Any) -> None:
            for name, x in model.named_parameters():  # transformers checks no shape when there is a quantizer.
                if x.shape != self.shapes.get(name, x.shape):
                    raise ValueError(f"{name} must have shape {tuple(self.shapes[name])}, got {tuple(x.shape)}")
            for name, module in list(model.named_modules()):
                if isinstance(module, _Saved):
                    model.set_submodule(name, module.layer(name))
            del model.hf_quantizer, model.config.quantization_config

    return Config


def from_pretrained(path: str | os.PathLike[str], **keywords: Any) -> Any:
    """The model that `save_pretrained` wrote, with its sparse layers, whose dense weights are never made.

    Args:
        path: A folder, or a name on the Hugging Face hub.
        **keywords: Those of transformers' `from_pretrained`, such as `dtype` or `attn_implementation="sparsa"`.
    """
    import transformers

    register()
    hub = {name: keywords[name] for name in _HUB_KEYWORDS if name in keywords}
    architectures = transformers.AutoConfig.from_pretrained(path, **hub).architectures
    if not architectures or not hasattr(transformers, architectures[0]):
        raise ValueError(
            f"{path} names the architectures {architectures}, which transformers does not have; "
            "build the model, and call sparsa.load_state_dict"
        )
    wants_report = keywords.pop("output_loading_info", False)
    model, report = getattr(transformers, architectures[0]).from_pretrained(
        path, quantization_config=_loader_config()(), output_loading_info=True, **keywords
    )
    if report["missing_keys"]:
        raise ValueError(f"the checkpoint in {path} lacks {sorted(report['missing_keys'])}")
    return (model, report) if wants_report else model
