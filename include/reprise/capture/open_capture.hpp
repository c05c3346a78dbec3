#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/capture/cuda_context.hpp"
#include "reprise/capture/forms.hpp"

namespace reprise::detail {

/// The pipeline for a `GraphCapture`, where the caller's own code stands in for `record`.
class OpenCapture {
 public:
  [[gnu::cold]] OpenCapture(Signature signature, const Flat& example, const CaptureOptions& options)
      : signature_(std::move(signature)), plan_(scope_plan(options)), context_(signature_.device) {
    const std::size_t memory = plan_.overlap == Overlap::off ? 0 : options.overlap_memory;
    run_.emplace(
        std::make_shared<Pool>(), Example{require_on_device(signature_), example},
        CapturedRunOptions{.overlap_memory = memory, .on_obstacle = OnObstacle::throw_with_line});
  }

  /// Until `finish`, as is the next.
  [[nodiscard]] const Tensors& inputs() const { return run_->inputs(); }

  /// Has `cleanup` run before each further operator of the capturing thread.
  void abandon(std::function<void()> cleanup) { run_->recorder().abandon(std::move(cleanup)); }

  [[gnu::cold]] std::shared_ptr<Executable> finish(Bundled outputs, PathsOf paths) {
    Captured captured = run_->finish(std::move(outputs), paths);
    run_.reset();
    std::vector<bool> written;
    for (std::size_t i = 0; i < captured.inputs.size(); ++i) {
      written.push_back(signature_.slots[i].kind == LeafKind::tensor &&
                        was_written(captured.record, captured.inputs[i]));
    }
    // Of all that the scope made and is still alive, only gradients are known to be meant to last.
    const auto gradients = gradients_in(captured.record);
    Draft draft = assemble(std::move(captured), signature_, plan_, std::move(written),
                           [&](const Buffer& buffer) { return gradients.contains(buffer.id()); });
    draft = arrange(std::move(draft), plan_);
    draft.choose(0);
    return publish(std::move(draft.executable));
  }

 private:
  Signature signature_;
  Plan plan_;
  CudaContext context_;
  std::optional<CapturedRun> run_;
};

}  // namespace reprise::detail
