// Attention on the CPU. Built once for each element type, which SPARSA_ELEMENT names.
#include "backward.h"
#include "forward.h"

using namespace sparsa;

extern "C" void attention_forward(const attention::Call* call, int64_t splits) {
  attention::forward(*call, splits);
}

extern "C" void attention_backward(const attention::Call* call, const attention::Gradients* grads) {
  attention::backward(*call, *grads);
}

extern "C" void attention_survey(const attention::Call* call, attention::Survey* survey) {
  *survey = attention::survey(*call);
}
