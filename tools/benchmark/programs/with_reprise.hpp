// reprise as a contender.
#pragma once

#include "contender.hpp"
#include "float64.hpp"
#include "reprise/reprise.hpp"

namespace bench {

/// A `Body` that owns a `GraphExec` or a `Graphed`, and throws its errors.
template <class Graph>
Body calling(std::shared_ptr<Graph> graph) {
  return [graph = std::move(graph)](const Tensors& in) { return reprise::or_throw((*graph)(in)); };
}

/// Those of the contenders "reprise" and "reprise fast".
inline reprise::CaptureOptions options_of(const Contender& self) {
  if (self.name == "reprise fast") return {.numerics = reprise::Numerics::fast, .freeze = true};
  self.require_name("reprise");
  return {};
}

inline auto captured(const Body& body, const Tensors& example,
                     const reprise::CaptureOptions& options = {}) {
  return std::make_shared<reprise::GraphExec<Tensors, Tensors>>(
      reprise::or_throw(reprise::capture(body, example, options)));
}

inline void add_facts(Contender& self, const reprise::Report& report) {
  self.facts.insert({{"nodes", static_cast<double>(report.nodes)},
                     {"longest_path", static_cast<double>(report.longest_path)},
                     {"staging_bytes", static_cast<double>(report.staging_bytes)},
                     {"frozen_bytes", static_cast<double>(report.frozen_bytes)},
                     {"overlapped", report.overlapped ? 1.0 : 0.0}});
}

/// `body` as this contender runs it: eager, hand-written or reprise. The outputs are checked.
inline Body entered(Contender& self, const Body& body, const std::vector<Tensors>& batches) {
  Body run = body;
  self.set_up([&] {
    if (self.name.starts_with("hand-written")) {
      run = sharing(std::make_shared<HandWritten>(body, batches.back()));
    } else if (self.name != "eager") {
      const auto exec = captured(body, batches.back(), options_of(self));
      add_facts(self, exec->report());
      run = calling(exec);
    }
  });
  const bool fast = self.name == "reprise fast";
  for (const Tensors& batch : batches)
    require_close(self.name, run(batch), body(batch), fast ? 0.05 : 1e-4);
  if (fast) self.facts.emplace("error", error_over_eager(run, body, in_float64(body), batches));
  TORCH_CHECK(!run(batches[0])[0].equal(run(batches[1])[0]), "the outputs ignore the inputs");
  return run;
}

}  // namespace bench
