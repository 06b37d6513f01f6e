// Drives llama.cpp as the other engines are driven: a prompt, then greedy tokens after it.
// Reads "prompt_tokens new_tokens" lines, and prints the seconds of prefill and decode.
#include <llama.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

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

  llama_batch batch = llama_batch_init(options.n_batch, 0, 1);

  // Feeds `count` tokens from `position`, ending in `last`, and returns the likeliest next one.
  const auto step = [&](llama_token last, int position, int count) -> llama_token {
    batch.n_tokens = count;
    for (int i = 0; i < count; ++i) {
      batch.token[i] = i + 1 < count ? std::rand() % vocabulary : last;
      batch.pos[i] = position + i;
      batch.n_seq_id[i] = 1;
      batch.seq_id[i][0] = 0;
      batch.logits[i] = i + 1 == count;
    }
    if (llama_decode(context, batch) != 0) std::exit(1);
    const float* logits = llama_get_logits_ith(context, count - 1);
    return std::max_element(logits, logits + vocabulary) - logits;
  };
  for (int length, wanted; std::scanf("%d %d", &length, &wanted) == 2;) {
    llama_memory_clear(llama_get_memory(context), false);
    const auto started = llama_time_us();
    llama_token last = step(10, 0, length);
    const auto prefilled = llama_time_us();
    for (int i = 1; i < wanted; ++i) last = step(last, length + i - 1, 1);
    std::printf("%f %f\n", (prefilled - started) / 1e6, (llama_time_us() - prefilled) / 1e6);
    std::fflush(stdout);
  }
}
