// Reads the weights of sash/kernels/program.py's records, and checks that they fit each other.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/checks.h"

namespace sash {

template <class T>
T field(nb::handle record, const char* name) {
  return nb::cast<T>(record.attr(name));
}

// In the structs, None is an empty vector, a null matrix or a soft cap of 0.
inline std::vector<float> floats_of(nb::handle record, const char* name) {
  const nb::object array = record.attr(name);
  return array.is_none() ? std::vector<float>{}
                         : nb::cast<std::vector<float>>(array.attr("tolist")());
}

inline const Matrix* matrix_of(nb::handle record, const char* name, bool optional = false) {
  if (optional && record.attr(name).is_none()) return nullptr;
  return &field<const OwnedMatrix&>(record, name);
}

inline float softcap_of(nb::handle record) {
  return field<std::optional<double>>(record, "softcap").value_or(0);
}

inline Norm norm_of(nb::handle record, const char* name) {
  const nb::object norm = record.attr(name);
  if (norm.is_none()) return {};
  return {floats_of(norm, "gain"), floats_of(norm, "bias"), float(field<double>(norm, "epsilon")),
          field<bool>(norm, "centered")};
}

inline Norm norm_of(nb::handle record, const char* name, Index width) {
  Norm norm = norm_of(record, name);
  check_norm(norm, width);
  return norm;
}

inline Scoring scoring_of(nb::handle scoring) {
  return {float(field<double>(scoring, "scale")), softcap_of(scoring), floats_of(scoring, "sinks")};
}

inline KeyWeights key_weights_of(nb::handle record) {
  const Matrix *key = matrix_of(record, "key"), *value = matrix_of(record, "value");
  check_matrix(*value, key->dtype, key->outputs, key->inputs);
  return {norm_of(record, "before", key->inputs), key, value, norm_of(record, "key_norm"),
          norm_of(record, "value_norm")};
}

inline AttentionWeights attention_weights_of(nb::handle record) {
  const Matrix *query = matrix_of(record, "query"), *output = matrix_of(record, "output");
  check_matrix(*output, query->dtype, query->inputs, query->outputs);
  QueryGrowth growth{};
  if (const nb::object given = record.attr("growth"); !given.is_none()) {
    growth = {field<double>(given, "rate"), field<Index>(given, "period")};
    require(growth.period > 0, "the growth has no period");
  }
  const bool sigmoid = field<std::string>(record, "gate_function") == "sigmoid";
  return {norm_of(record, "before", query->inputs),
          query,
          norm_of(record, "query_norm"),
          scoring_of(record.attr("scoring")),
          output,
          norm_of(record, "after", query->inputs),
          matrix_of(record, "gate", true),
          sigmoid ? GateFunction::kSigmoid : GateFunction::kSoftplus,
          growth};
}

inline FeedForwardWeights feed_forward_weights_of(nb::handle record) {
  static const std::map<std::string, Activation> activations = {
      {"silu", Activation::kSilu},
      {"gelu", Activation::kGelu},
      {"gelu_tanh", Activation::kGeluTanh},
      {"clamped_swiglu", Activation::kClampedSwiglu}};
  const Matrix *up = matrix_of(record, "up"), *gate = matrix_of(record, "gate", true),
               *down = matrix_of(record, "down");
  if (gate) check_matrix(*gate, up->dtype, up->outputs, up->inputs);
  check_matrix(*down, up->dtype, up->inputs, up->outputs);
  return {norm_of(record, "before", up->inputs),
          up,
          gate,
          activations.at(field<std::string>(record, "activation")),
          down,
          norm_of(record, "after", up->inputs)};
}

inline MixtureWeights mixture_weights_of(nb::handle record) {
  const Matrix* router = matrix_of(record, "router");
  const nb::object routing = record.attr("routing");
  MixtureWeights weights{norm_of(record, "before_router", router->inputs),
                         router,
                         {field<Index>(routing, "top"), field<bool>(routing, "sigmoid"),
                          field<bool>(routing, "normalized"), softcap_of(routing)},
                         floats_of(record, "gains"),
                         floats_of(record, "selection_bias"),
                         norm_of(record, "before", router->inputs),
                         {},
                         norm_of(record, "after", router->inputs)};
  for (nb::handle given : record.attr("experts")) {
    weights.experts.push_back(feed_forward_weights_of(given));
    const FeedForwardWeights &expert = weights.experts.back(), &first = weights.experts[0];
    check_matrix(*expert.up, router->dtype, first.up->outputs, router->inputs);
    require(same_format(*expert.up, *first.up) && same_format(*expert.down, *first.down) &&
                !expert.gate == !first.gate &&
                (!first.gate || same_format(*expert.gate, *first.gate)),
            "the experts differ in format");
  }
  const Index count = std::ssize(weights.experts);
  require(0 < weights.routing.top && weights.routing.top <= count, "too few experts");
  require(router->outputs == count, "the router does not match the experts");
  for (const std::vector<float>* values : {&weights.gains, &weights.selection_bias}) {
    require(values->empty() || std::ssize(*values) == count, "one gain or bias for each expert");
  }
  return weights;
}

inline HeadWeights head_weights_of(nb::handle record) {
  const Matrix* output = matrix_of(record, "output");
  return {norm_of(record, "before", output->inputs), output, softcap_of(record)};
}

}  // namespace sash
