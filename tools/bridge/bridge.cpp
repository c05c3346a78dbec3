// The Python module `reprise_bridge`, which lets a Python function serve as the body of `graphed`.
// With it, models and test inputs that exist only in Python run through reprise unchanged. It is a
// tool for tests and benchmarks, and is not installed. bodies.py gives it a typed interface.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/at_once.hpp"
#include "reprise/reprise.hpp"

namespace bridge {

namespace py = pybind11;

using Tensors = std::vector<at::Tensor>;

struct Inputs {
  Tensors tensors;
};

using Graphed = reprise::Graphed<Inputs, Tensors>;

namespace {

/// A body that calls `function`. reprise may copy, call and destroy it without holding the GIL.
auto body_of(py::function function) {
  const auto destroy = [](py::function* held) {
    const py::gil_scoped_acquire gil;
    delete held;
  };
  const std::shared_ptr<py::function> shared{new py::function{std::move(function)}, destroy};
  return [shared](const Inputs& in) {
    const py::gil_scoped_acquire gil;
    try {
      return (*shared)(*py::cast(in.tensors)).cast<Tensors>();
    } catch (const py::error_already_set& error) {
      throw std::runtime_error{error.what()};
    }
  };
}

Graphed make_graphed(py::function function, bool fast, bool freeze,
                     std::optional<std::size_t> recheck) {
  reprise::GraphedOptions options;
  if (fast) options.capture.numerics = reprise::Numerics::fast;
  options.capture.freeze = freeze;
  if (recheck) options.recheck = *recheck;
  return reprise::graphed<Inputs>(body_of(std::move(function)), std::move(options));
}

/// An error becomes a RuntimeError whose text starts with the error's code.
Tensors call(const Graphed& graphed, Tensors tensors) {
  // Autograd's threads need the GIL if the body runs backward.
  const py::gil_scoped_release without_gil;
  reprise::Result<Tensors> result = graphed(Inputs{std::move(tensors)});
  if (!result) {
    throw std::runtime_error{c10::str(result.error().code(), ": ", result.error().message())};
  }
  return std::move(*result);
}

/// The fields of `bodies.Report`, or nothing if there is no graph.
py::dict report_of(const Graphed& graphed) {
  py::dict fields;
  if (const std::optional<reprise::Report> report = graphed.report()) {
    fields["text"] = c10::str(*report);
    fields["notes"] = report->notes;
    fields["fused"] = !report->fusions.empty();
    fields["fast"] = report->fast;
    fields["breaks"] = !report->breaks.empty();
  }
  return fields;
}

std::map<std::string, std::size_t> stats_of(const Graphed& graphed) {
  const reprise::GraphedStats stats = graphed.stats();
  return {
      {"captures", stats.captures},
      {"replays", stats.replays},
      {"failed_guards", stats.failed_guards},
      // These say why there was no replay.
      {"eager_calls", stats.eager_calls},
      {"fallbacks", stats.fallbacks},
      {"eager_early", stats.eager.early},
      {"eager_cost", stats.eager.cost},
      {"eager_arguments", stats.eager.arguments},
  };
}

}  // namespace
}  // namespace bridge

PYBIND11_MODULE(reprise_bridge, python_module) {
  reprise::detail::at_once_for_testing() = true;  // It serves to test and time the final graphs.
  pybind11::class_<bridge::Graphed>(python_module, "Graphed")
      .def(pybind11::init(&bridge::make_graphed))
      .def("__call__", &bridge::call)
      .def("report", &bridge::report_of)
      .def("stats", &bridge::stats_of);
}
