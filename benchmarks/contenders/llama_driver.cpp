// Drives llama.cpp as the other engines are driven: a prompt, then greedy tokens after it.
// Reads "sequences prompt_tokens new_tokens" lines, and prints the seconds of prefill and decode.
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
  options.n_seq_max = std::atoi(arguments[4]);
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  options.swa_full = false;
  llama_context* context = llama_init_from_model(model, options);
  if (!context) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

  llama_batch batch = llama_batch_init(options.n_batch, 0, 1);

  // Feeds each sequence `count` tokens from `position`, and replaces its last with the next.
  const auto step = [&](std::vector<llama_token>& last, int position, int count) {
    batch.n_tokens = 0;
    for (int sequence = 0; sequence < static_cast<int>(last.size()); ++sequence) {
      for (int i = 0; i < count; ++i) {
        const int at = batch.n_tokens++;
        batch.token[at] = i + 1 < count ? std::rand() % vocabulary : last[sequence];
        batch.pos[at] = position + i;
        batch.n_seq_id[at] = 1;
        batch.seq_id[at][0] = sequence;
        batch.logits[at] = i + 1 == count;
      }
    }
    if (llama_decode(context, batch) != 0) std::exit(1);
    for (int sequence = 0; sequence < static_cast<int>(last.size()); ++sequence) {
      const float* logits = llama_get_logits_ith(context, (sequence + 1) * count - 1);
      last[sequence] = std::max_element(logits, logits + vocabulary) - logits;
    }
  };
  for (int sequences, length, wanted; std::scanf("%d %d %d", &sequences, &length, &wanted) == 3;) {
    llama_memory_clear(llama_get_memory(context), false);
    std::vector<llama_token> last(sequences, 10);
    const auto started = llama_time_us();
    step(last, 0, length);
    const auto prefilled = llama_time_us();
    for (int i = 1; i < wanted; ++i) step(last, length + i - 1, 1);
    std::printf("%f %f\n", (prefilled - started) / 1e6, (llama_time_us() - prefilled) / 1e6);
    std::fflush(stdout);
  }
}
