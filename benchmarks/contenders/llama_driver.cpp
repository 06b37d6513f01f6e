// Drives llama.cpp as the other engines are driven: a prompt, then greedy tokens after it.
// Reads "prompt_tokens new_tokens" lines, and prints the seconds of prefill and of decode.
#include <llama.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

int main(int, char** arguments) {
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = std::atoi(arguments[2]);
  options.n_threads = options.n_threads_batch = std::atoi(arguments[3]);
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  options.swa_full = false;
  llama_context* context = llama_init_from_model(model, options);
  if (!context) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

  const auto next = [&](llama_token* tokens, int count) {
    if (llama_decode(context, llama_batch_get_one(tokens, count)) != 0) std::exit(1);
    const float* logits = llama_get_logits_ith(context, -1);
    return static_cast<llama_token>(std::max_element(logits, logits + vocabulary) - logits);
  };
  for (int length, wanted; std::scanf("%d %d", &length, &wanted) == 2; std::fflush(stdout)) {
    llama_memory_clear(llama_get_memory(context), false);
    std::vector<llama_token> prompt(length);
    for (llama_token& token : prompt) token = std::rand() % vocabulary;
    const auto started = llama_time_us();
    llama_token token = next(prompt.data(), length);
    const auto prefilled = llama_time_us();
    for (int i = 1; i < wanted; ++i) token = next(&token, 1);
    std::printf("%f %f\n", (prefilled - started) / 1e6, (llama_time_us() - prefilled) / 1e6);
  }
}
