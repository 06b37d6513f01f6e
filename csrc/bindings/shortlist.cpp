// The Shortlist of sash/kernels/interface.py.
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "bindings/weights.h"
#include "paths.h"
#include "repack.h"
#include "scratch.h"
#include "system.h"

namespace sash {
namespace {

class Shortlist {
 public:
  Shortlist(const Path& path, nb::handle head, Index first, Index capacity)
      : path_(path),
        head_(head_weights_of(head)),
        first_(*head_.output),
        copies_(*head_.output),
        capacity_(capacity) {
    require(0 < first && first <= first_.outputs && capacity >= 0 && first_.bias.empty(),
            "the shortlist does not fit the head");
    storage_ = allocate(matrix_bytes(capacity, copies_.inputs, copies_.format));
    first_.outputs = first, copies_.outputs = 0, copies_.data = storage_.get();
  }

  void add(const std::vector<Index>& tokens) {
    for (const Index token : tokens) {
      require(first_.outputs <= token && token < head_.output->outputs, "no such row");
      require(copies_.outputs < capacity_, "the shortlist is full");
      append_row(*head_.output, token, copies_);
      tokens_.push_back(token);
    }
  }

  std::pair<nb::object, std::vector<float>> logits(const Threads& threads,
                                                   const Floats<2>& x) const {
    const Index rows = size(x, 0), width = head_.output->outputs;
    require(rows > 0 && size(x, 1) == first_.inputs, "the rows do not match the weights");
    Allocation values = allocate(rows * width * sizeof(float));
    const Rows in{x.data(), rows, first_.inputs},
        out{static_cast<float*>(values.get()), rows, width};
    std::vector<float> totals(rows), more(rows, kNever);
    {
      const nb::gil_scoped_release unlocked;
      const Scratch<float> scratch(rows * (first_.outputs + copies_.outputs));
      const Rows low{scratch.at(0), rows, first_.outputs}, high{low[rows], rows, copies_.outputs};
      run(threads, first_, in, low, totals.data());
      if (copies_.outputs) run(threads, copies_, in, high, more.data());
      for (Index r = 0; r < rows; ++r) {
        std::fill(std::copy_n(low[r], low.width, out[r]), out[r + 1], kNever);
        for (Index i = 0; i < high.width; ++i) out[r][tokens_[i]] = high[r][i];
        const float gap = std::abs(totals[r] - more[r]);
        totals[r] = std::max(totals[r], more[r]) + std::log1p(std::exp(-gap));
      }
    }
    return {to_numpy(std::move(values), rows, width), totals};
  }

 private:
  static constexpr float kNever = -std::numeric_limits<float>::infinity();

  void run(const Threads& threads, const Matrix& part, Rows x, Rows logits, float* totals) const {
    const HeadWeights weights{head_.before, &part, head_.softcap};
    path_.operations(part.dtype).head(threads, weights, x, logits, totals);
  }

  const Path path_;
  const HeadWeights head_;
  Matrix first_;  // the head's own first rows, in place
  Matrix copies_;
  const Index capacity_;
  Allocation storage_;
  std::vector<Index> tokens_;  // of the copies
};

}  // namespace

void bind_shortlist(nb::module_& m) {
  nb::class_<Shortlist>(m, "Shortlist")
      .def(nb::init<const Path&, nb::handle, Index, Index>(), nb::keep_alive<1, 3>())
      .def("add", &Shortlist::add)
      .def("logits", &Shortlist::logits);
}

}  // namespace sash
