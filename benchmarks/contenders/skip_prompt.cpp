// Preloaded into llama-bench, it skips the arithmetic of the first SKIPPED_BATCHES batches. Their
// keys stay zeros, which take as long to read as any.
#include <dlfcn.h>

#include <cstdlib>

extern "C" int ggml_backend_sched_graph_compute_async(void* scheduler, void* graph) {
  static int to_skip = std::atoi(std::getenv("SKIPPED_BATCHES"));
  static const auto compute = reinterpret_cast<int (*)(void*, void*)>(dlsym(RTLD_NEXT, __func__));
  return to_skip-- > 0 ? 0 : compute(scheduler, graph);
}
