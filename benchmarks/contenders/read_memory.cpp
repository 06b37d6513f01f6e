// Reads memory as fast as it can, with a given number of streams a thread.
#include <omp.h>

#include <cstddef>

using Line [[gnu::vector_size(64)]] = long;

template <int kStreams>
long sum(const Line* data, std::size_t lines, std::size_t ahead) {
  Line total{};
  const std::size_t length = lines / kStreams - ahead;
  for (std::size_t i = 0; i < length; ++i) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const Line* line = data + stream * length + i;
      if (ahead) __builtin_prefetch(line + ahead);
      total += *line;
    }
  }
  long result = 0;
  for (int lane = 0; lane < 8; ++lane) result += total[lane];
  return result;
}

extern "C" long read_memory(const Line* data, std::size_t bytes, int streams, int ahead) {
  long total = 0;
#pragma omp parallel reduction(+ : total)
  {
    const std::size_t lines = bytes / sizeof(Line) / omp_get_num_threads();
    const auto read = streams == 1 ? sum<1> : streams == 4 ? sum<4> : sum<8>;
    total += read(data + lines * omp_get_thread_num(), lines, ahead);
  }
  return total;
}
