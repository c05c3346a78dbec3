#pragma once

#include <algorithm>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "reprise/cache/exec_graphs.hpp"
#include "reprise/cache/graph_cache.hpp"
#include "reprise/cache/settings.hpp"
#include "reprise/core/value.hpp"
#include "reprise/graph/entry_points.hpp"
#include "reprise/torch/process.hpp"

namespace reprise::detail {

inline const bool values_are_numbers = (number_maker = &make_number) != nullptr;

class ThreadBoundCapture final : public AnyCapture {
 public:
  ThreadBoundCapture(const Flat& example, PathsOf paths, const CaptureOptions& options)
      : extents_(example.extents),
        open_(signature_to_capture(example, paths, device_for(example)), example, options) {}

  [[nodiscard]] Bundled inputs() const override { return {open_.inputs(), extents_}; }
  [[nodiscard]] bool on_own_thread() const override {
    return thread_ == std::this_thread::get_id();
  }

  std::unique_ptr<AnyExec> finish(const Flat& out, PathsOf paths) override {
    return std::make_unique<ExecGraphs>(open_.finish(own(out), paths));
  }

 private:
  /// Only the thread that began a capture can end it. From any other, that is left to its next
  /// operator or capture.
  void abandon() noexcept override {
    if (on_own_thread()) return delete this;
    open_.abandon([this] {
      if (on_own_thread()) delete this;
    });
  }

  std::thread::id thread_ = std::this_thread::get_id();
  Extents extents_;
  OpenCapture open_;
};

REPRISE_DECL std::unique_ptr<AnyExec> make_exec(std::unique_ptr<Body> body, const Flat& example,
                                                CaptureOptions options) {
  const Signature signature =
      signature_to_capture(example, body->input_paths, device_for(*body, example, options));
  return std::make_unique<ExecGraphs>(std::move(body), std::move(options),
                                      Example{signature, example});
}

REPRISE_DECL std::vector<Error> find_obstacles(Body& body, const Flat& example,
                                               CaptureOptions options) {
  std::vector<Obstacle> obstacles;
  try {
    options.overlap = Overlap::off;
    options.fuse = false;
    std::optional<c10::Device> device = device_for(example);
    if (device->is_cpu()) {
      const Signature signature = signature_of("input", example, body.input_paths, c10::kCPU);
      WarmUp warm_up{open_context(c10::kCPU), body, options};
      device = until_gpu(warm_up, /*forward_only=*/false,
                         [&] { obstacles = warm_up.settle({signature, example}); });
    }
    if (device) {
      const Signature signature = signature_to_capture(example, body.input_paths, *device);
      WarmUp warm_up{open_context(*device), body, options};
      obstacles = warm_up.settle({signature, example});
      if (obstacles.empty()) capture_graph(warm_up, {signature, example}, nullptr);
    }
  } catch (const NeedsHost&) {
    return {};
  } catch (...) {
    return {current_error(Errc::capture_failed, "the check failed")};
  }
  std::vector<Error> errors;
  for (const Obstacle& obstacle : obstacles) {
    Error error = obstacle.located();
    if (std::find(errors.begin(), errors.end(), error) == errors.end())
      errors.push_back(std::move(error));
  }
  return errors;
}

REPRISE_DECL Bundled run_region(HostRegion region, const Flat& in) {
  const Tensors inputs = eager_inputs(in, device_for(in));
  Interceptor* interceptor = active_interceptor();
  return interceptor != nullptr ? interceptor->on_region(region, inputs) : region(inputs);
}

REPRISE_DECL Bundled tensors_for(const Flat& flat) {
  Bundled bundle{eager_inputs(flat, device_for(flat)), flat.extents};
  for (const Leaf& leaf : flat.leaves) bundle.kinds.push_back(leaf.kind);
  return bundle;
}

/// The host is about to read `predicate`, which would break a capture.
inline void require_readable(const at::Tensor& predicate, std::string_view construct) {
  if (recording() || !is_capturing(predicate.device())) return;
  raise(Errc::host_sync, construct,
        " is called inside a capture that reprise does not record; make the outer graph with "
        "reprise::capture");
}

REPRISE_DECL Bundled run_loop(const WhileLoop& loop, Bundled initial) {
  LoopRun run{loop, std::move(initial)};
  if (Interceptor* interceptor = active_interceptor()) {
    if (auto result = interceptor->on_loop(run)) return *std::move(result);
  }
  require_readable(run.predicate, loop_name);
  return run.finish();
}

REPRISE_DECL Bundled run_cond(const Cond& cond) {
  require_predicate(cond.predicate, cond_name);
  if (Interceptor* interceptor = active_interceptor()) {
    if (auto result = interceptor->on_cond(cond)) return *std::move(result);
  }
  require_readable(cond.predicate, cond_name);
  return run_branch(cond);
}

REPRISE_DECL AnyCapture::Pointer begin_capture(const Flat& example, PathsOf paths,
                                               const CaptureOptions& options) {
  return AnyCapture::Pointer{new ThreadBoundCapture{example, paths, options}};
}

REPRISE_DECL std::unique_ptr<AnyGraphed> make_graphed(std::unique_ptr<Body> body,
                                                      GraphedOptions options) {
  std::optional<Error> fault = resolve(options);
  return std::make_unique<GraphCache>(std::move(body), std::move(options), std::move(fault));
}

}  // namespace reprise::detail
