"""A pretrained language model under a sliding window, with and without the first few tokens as attention sinks."""

from language import evaluate, make_parser, read_sequences
from transformers import AutoModelForCausalLM

import sparsa
from sparsa import masks


def main() -> None:
    parser = make_parser(__doc__, length=1024)
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--sinks", type=int, default=4)
    options = parser.parse_args()
    sequences = read_sequences(options, options.sequences)
    model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device)

    def window(q_len: int, kv_len: int) -> sparsa.Mask:
        return masks.sliding_window(q_len, options.window - 1, kv_len=kv_len)

    def window_and_sinks(q_len: int, kv_len: int) -> sparsa.Mask:
        # The model's own causal mask still applies, so the sinks do not see ahead.
        return window(q_len, kv_len) | masks.global_tokens(q_len, range(min(options.sinks, kv_len)), kv_len=kv_len)

    print(f"{'attention':<28}{'perplexity':>12}{'ms':>10}")
    print("{:<28}{:>12.2f}{:>10.1f}".format("stock", *evaluate(model, sequences)))
    for name, mask in (
        ("sparsa, causal", None),
        (f"window of {options.window}", window),
        (f"window and {options.sinks} sinks", window_and_sinks),
    ):
        print("{:<28}{:>12.2f}{:>10.1f}".format(name, *evaluate(sparsa.hf.enable(model, mask), sequences)))


if __name__ == "__main__":
    main()
