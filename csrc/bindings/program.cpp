// Runs a program, the records of sash/kernels/program.py, in one call. A return to Python between
// two records would take microseconds, since the weights have pushed it out of the caches.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <cstring>
#include <functional>

#include "bindings/checks.h"
#include "bindings/weights.h"
#include "paths.h"
#include "system.h"

namespace sash {
namespace {

// With more rows a step may take seconds, so Ctrl-C is looked for between its records.
constexpr Index kUninterruptedRows = 64;

struct Selection {
  std::optional<std::vector<Index>> index;
  const Batch* batch = nullptr;  // null if there are no rows
};

struct LayerWork {
  Selection writes, queries;
};

struct Buffer {
  Allocation memory;
  Index width = 0;
  Rows rows(Index count) const { return {static_cast<float*>(memory.get()), count, width}; }
};

// One run of a program: its step and its buffers.
struct Run {
  const Threads& threads;
  std::vector<Index> tokens, positions, types;
  std::vector<LayerWork> layers;
  std::vector<const OwnedPages*> pages;
  std::vector<std::pair<Index, Floats<2>>> inserted;
  std::vector<Buffer> buffers;
  Index rows = 0;
  bool wants_head = false;

  Rows operator[](int name) const {
    require(bool(buffers[name].memory), "a buffer is read before it is written");
    return buffers[name].rows(rows);
  }

  Rows at(int name, Index width) const {
    require((*this)[name].width == width, "the rows do not match the weights");
    return (*this)[name];
  }

  // The buffer is replaced only afterwards, so `fill` may still read it.
  void set(int name, Index width, const auto& fill) {
    Buffer made{allocate(rows * width * sizeof(float)), width};
    fill(made.rows(rows));
    buffers[name] = std::move(made);
  }

  // `to` may be `from`, since the indices ascend.
  void gather(const std::vector<Index>& index, Rows from, float* to) const {
    for (Index last = -1; const Index row : index) {
      require(std::exchange(last, row) < row && row < rows, "a selection is out of order or range");
      std::memmove(to, from[row], from.width * sizeof(float));
      to += from.width;
    }
  }
};

using Compiled = std::function<void(Run&)>;

std::string kind_of(nb::handle record) { return field<std::string>(record.type(), "__name__"); }

// A view whose rows are as wide as the norm.
Rows by_norm(Rows x, const Norm& norm) {
  const Index width = norm.gain.empty() ? x.width : std::ssize(norm.gain);
  require(x.width % width == 0, "a norm has the wrong width");
  check_norm(norm, width);
  return {x.data, x.count * (x.width / width), width};
}

Selection selection_of(nb::handle selection) {
  if (selection.is_none()) return {};
  return {nb::cast<std::optional<std::vector<Index>>>(selection[0]),
          nb::cast<const Batch*>(selection[1])};
}

// In decode, most layers share one of two objects.
std::vector<LayerWork> layers_of(nb::handle given) {
  std::vector<LayerWork> layers;
  std::vector<PyObject*> objects;
  for (nb::handle work : given) {
    const auto same = std::ranges::find(objects, work.ptr());
    layers.push_back(same != objects.end()
                         ? layers[same - objects.begin()]
                         : LayerWork{selection_of(work[0]), selection_of(work[1])});
    objects.push_back(work.ptr());
  }
  return layers;
}

class Program {
 public:
  Program(const Program&) = delete;  // its compiled records point to it
  Program(const Path& path, nb::tuple records) : path_(path), records_(records) {
    using Compile = Compiled (Program::*)(nb::handle);
    static const std::map<std::string, Compile> kinds = {
        {"Embed", &Program::embed},         {"Zero", &Program::zero},
        {"Copy", &Program::copy},           {"Scale", &Program::scale},
        {"Normalize", &Program::normalize}, {"Add", &Program::add},
        {"Project", &Program::project},     {"StoreKeys", &Program::store_keys},
        {"Attend", &Program::attend},       {"FeedForward", &Program::feed_forward},
        {"Mixture", &Program::mixture},     {"Head", &Program::head},
        {"Insert", &Program::insert},
    };
    for (nb::handle record : records) {
      const auto kind = kinds.find(kind_of(record));
      require(kind != kinds.end(), "the CPU has no such operation");
      compiled_.push_back((this->*kind->second)(record));
      previous_ = record;
    }
  }

  nb::list run(const Threads& threads, nb::handle step, const std::vector<std::string>& wanted,
               const std::vector<std::pair<std::string, Floats<2>>>& given) const {
    Run run{threads,
            nb::cast<std::vector<Index>>(step[0]),
            nb::cast<std::vector<Index>>(step[1]),
            nb::cast<std::vector<Index>>(step[4]),
            layers_of(step[2]),
            nb::cast<std::vector<const OwnedPages*>>(step[3]),
            nb::cast<decltype(Run::inserted)>(step[5]),
            std::vector<Buffer>(names_.size())};
    run.rows = given.empty() ? std::ssize(run.tokens) : size(given[0].second, 0);
    run.wants_head =
        std::ranges::count(wanted, "logits") + std::ranges::count(wanted, "log_sum_exp");
    for (const auto& input : given) {
      const Floats<2>& array = input.second;
      require(size(array, 0) == run.rows, "the rows differ in number");
      run.set(find(input.first), size(array, 1),
              [&](Rows to) { std::memcpy(to.data, array.data(), array.nbytes()); });
    }
    {
      const nb::gil_scoped_release unlocked;
      for (auto next = compiled_.begin(); run.rows && next != compiled_.end(); ++next) {
        if (run.rows > kUninterruptedRows) {
          const nb::gil_scoped_acquire locked;
          if (PyErr_CheckSignals()) throw nb::python_error();
        }
        (*next)(run);
      }
    }
    nb::list results;
    for (std::size_t i = 0; run.rows && i < wanted.size(); ++i) {
      const int name = find(wanted[i]);
      const Index width = run[name].width;
      results.append(to_numpy(std::move(run.buffers[name].memory), run.rows, width));
    }
    return results;
  }

 private:
  int find(const std::string& name) const {
    const auto found = std::ranges::find(names_, name);
    require(found != names_.end(), "the program has no such buffer");
    return found - names_.begin();
  }

  int named(const std::string& name) {
    if (!std::ranges::count(names_, name)) names_.push_back(name);
    return find(name);
  }

  int buffer(nb::handle record, const char* name) {
    return named(field<std::string>(record, name));
  }

  const Operations& on(const Matrix& matrix) const { return path_.operations(matrix.dtype); }

  Compiled embed(nb::handle record) {
    return [this, table = matrix_of(record, "table"), into = buffer(record, "into"),
            by = field<std::string>(record, "by")](Run& run) {
      const auto& ids = by == "tokens" ? run.tokens : by == "positions" ? run.positions : run.types;
      require(std::ssize(ids) == run.rows, "one token for each row");
      for (const Index id : ids) require(id >= 0 && id < table->outputs, "no such row");
      run.set(into, table->inputs,
              [&](Rows out) { on(*table).embed(run.threads, *table, ids, out); });
    };
  }

  Compiled insert(nb::handle record) {
    return [into = buffer(record, "into")](Run& run) {
      for (const auto& [row, vectors] : run.inserted) {
        require(row >= 0 && row + size(vectors, 0) <= run.rows, "the vectors lie outside the rows");
        std::memcpy(run.at(into, size(vectors, 1))[row], vectors.data(), vectors.nbytes());
      }
    };
  }

  Compiled zero(nb::handle record) {
    return [into = buffer(record, "into"), like = buffer(record, "like")](Run& run) {
      run.set(into, run[like].width, [](Rows out) { std::fill(out[0], out[out.count], 0.0f); });
    };
  }

  Compiled copy(nb::handle record) {
    std::vector<int> sources;
    for (nb::handle name : record.attr("sources"))
      sources.push_back(named(nb::cast<std::string>(name)));
    return [sources, into = buffer(record, "into")](Run& run) {
      Index width = 0;
      for (const int source : sources) width += run[source].width;
      run.set(into, width, [&](Rows out) {
        for (Index row = 0; row < out.count; ++row) {
          float* to = out[row];
          for (const int source : sources)
            to = std::copy_n(run[source][row], run[source].width, to);
        }
      });
    };
  }

  Compiled scale(nb::handle record) {
    return [this, factor = float(field<double>(record, "factor")), x = buffer(record, "buffer")](
               Run& run) { path_.operations(DType::kFloat32).scale(run.threads, factor, run[x]); };
  }

  Compiled normalize(nb::handle record) {
    return [this, norm = norm_of(record, "norm"), x = buffer(record, "buffer")](Run& run) {
      path_.operations(DType::kFloat32).normalize_rows(run.threads, norm, by_norm(run[x], norm));
    };
  }

  Compiled add(nb::handle record) {
    return [this, norm = norm_of(record, "norm"), source = buffer(record, "source"),
            into = buffer(record, "into")](Run& run) {
      const Rows from = run[source], to = run.at(into, from.width);
      path_.operations(DType::kFloat32)
          .add_normalized(run.threads, norm, by_norm(from, norm), by_norm(to, norm));
    };
  }

  Compiled project(nb::handle record) {
    return [this, matrix = matrix_of(record, "matrix"), source = buffer(record, "source"),
            into = buffer(record, "into")](Run& run) {
      run.set(into, matrix->outputs, [&](Rows out) {
        on(*matrix).linear(run.threads, *matrix, run.at(source, matrix->inputs), out);
      });
    };
  }

  Compiled store_keys(nb::handle record) {
    return [this, weights = key_weights_of(record), layer = field<Index>(record, "layer"),
            x = named("x")](Run& run) {
      const auto& [index, batch] = run.layers.at(layer).writes;
      if (!batch) return;
      Rows rows = run.at(x, weights.key->inputs);
      std::vector<float> selected(index ? index->size() * rows.width : 0);
      if (index) {
        run.gather(*index, rows, selected.data());
        rows = {selected.data(), std::ssize(*index), rows.width};
      }
      check_keys(weights, rows, *run.pages.at(layer), *batch);
      on(*weights.key).store_keys(run.threads, weights, rows, *run.pages[layer], *batch);
    };
  }

  Compiled attend(nb::handle record) {
    const Index layer = field<Index>(record, "layer"), source = field<Index>(record, "kv_source");
    // It takes over a StoreKeys just before it, so that the two may share their normalised inputs.
    std::optional<KeyWeights> keys;
    Compiled store_alone;
    if (kind_of(previous_) == "StoreKeys" && field<Index>(previous_, "layer") == layer &&
        layer == source && nb::getattr(previous_, "before").is(nb::getattr(record, "before"))) {
      keys = key_weights_of(previous_);
      check_matrix(*keys->key, matrix_of(record, "query")->dtype, keys->key->outputs,
                   matrix_of(record, "query")->inputs);
      store_alone = std::move(compiled_.back());
      compiled_.pop_back();
    }
    return [this, weights = attention_weights_of(record), keys, store_alone, layer, source,
            x = named("x")](Run& run) {
      const auto& [writes, queries] = run.layers.at(layer);
      const auto& [index, batch] = queries;
      const bool together = keys && writes.batch == batch && !writes.index && !index;
      if (keys && !together) store_alone(run);
      if (index) {
        for (const Buffer& buffer : run.buffers) {
          if (const Rows all = buffer.rows(run.rows); all.data) run.gather(*index, all, all.data);
        }
      }
      run.rows = !batch ? 0 : index ? std::ssize(*index) : run.rows;
      if (!run.rows) return;
      const Rows rows = run.at(x, weights.query->inputs);
      check_attention(weights, rows, *run.pages.at(source), *batch);
      if (together) check_keys(*keys, rows, *run.pages[source], *batch);
      on(*weights.query)
          .add_attention(run.threads, weights, together ? &*keys : nullptr, rows,
                         *run.pages[source], *batch);
    };
  }

  Compiled feed_forward(nb::handle record) {
    const auto given = field<std::optional<std::pair<std::string, Index>>>(record, "factors");
    return [this, weights = feed_forward_weights_of(record), source = buffer(record, "source"),
            into = buffer(record, "into"), factors = given ? named(given->first) : -1,
            column = given ? given->second : 0](Run& run) {
      const Matrix& up = *weights.up;
      Rows columns{};
      if (factors >= 0) {
        columns = run[factors];
        require(column >= 0 && column + up.outputs <= columns.width, "too few factors");
        columns.data += column;
      }
      on(up).add_feed_forward(run.threads, weights, run.at(source, up.inputs),
                              run.at(into, up.inputs), columns);
    };
  }

  Compiled mixture(nb::handle record) {
    return [this, weights = mixture_weights_of(record), source = buffer(record, "source"),
            into = buffer(record, "into")](Run& run) {
      const Index width = weights.router->inputs;
      on(*weights.router)
          .add_experts(run.threads, weights, run.at(source, width), run.at(into, width));
    };
  }

  Compiled head(nb::handle record) {
    return [this, weights = head_weights_of(record), x = named("x"), logits = named("logits"),
            sums = named("log_sum_exp")](Run& run) {
      if (!run.wants_head) return;
      const Matrix& matrix = *weights.output;
      run.set(sums, 1, [](Rows) {});
      run.set(logits, matrix.outputs, [&](Rows out) {
        on(matrix).head(run.threads, weights, run.at(x, matrix.inputs), out, run[sums].data);
      });
    };
  }

  const Path path_;
  const nb::tuple records_;           // which own the matrices
  nb::handle previous_ = nb::none();  // while compiling
  std::vector<std::string> names_;
  std::vector<Compiled> compiled_;
};

}  // namespace

void bind_program(nb::module_& m) {
  nb::class_<Program>(m, "Program")
      .def(nb::init<const Path&, nb::tuple>())
      .def("run", &Program::run);
}

}  // namespace sash
