#pragma once

#include <memory>
#include <optional>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/graph/graph_exec.hpp"

namespace reprise {
namespace detail {

/// A `GraphCapture` without its types.
class OpenCapture {
 public:
  [[gnu::cold]] OpenCapture(const Flat& example, PathsOf paths, CaptureOptions options)
      : signature_(signature_of("input", example, paths, device_for(example))),
        options_(std::move(options)),
        bench_((require_gpu(signature_.device), signature_.device)) {
#if REPRISE_HAS_CUDA
    const std::size_t budget = options_.overlap == Overlap::on ? options_.overlap_memory : 0;
    session_.emplace(std::make_shared<Pool>(), signature_, example, SessionOptions{budget});
    inputs_ = session_->inputs();
#endif
  }

  [[nodiscard]] const Tensors& inputs() const { return inputs_; }
  [[nodiscard]] bool on_own_thread() const { return thread_ == std::this_thread::get_id(); }

  /// Only the thread that began a capture can end it. From any other, that is left to its next
  /// operator or capture.
  struct Abandon {
    void operator()(OpenCapture* capture) const noexcept {
#if REPRISE_HAS_CUDA
      if (!capture->on_own_thread() && capture->session_) {
        capture->session_->recorder().abandon([capture] {
          if (capture->on_own_thread()) delete capture;
        });
        return;
      }
#endif
      delete capture;
    }
  };

  [[gnu::cold]] std::unique_ptr<Exec> finish([[maybe_unused]] const Flat& out,
                                             [[maybe_unused]] PathsOf paths) {
#if REPRISE_HAS_CUDA
    Captured captured = session_->finish(own(out), paths);
    session_.reset();
    require_work(captured);
    std::vector<bool> written;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      written.push_back(signature_.slots[i].kind == LeafKind::tensor &&
                        was_written(captured.record, inputs_[i]));
    }
    const std::vector<Buffer> gradients = gradients_in(captured.record);
    auto replayer = std::make_unique<Replayer>(signature_, std::move(captured), std::move(written));
    for (const Buffer& gradient : gradients) replayer->liveness.watch_leftover(gradient);

    std::shared_ptr<const Graph> branched;
    if (options_.overlap == Overlap::on) {
      branched = overlap(*replayer);
    } else {
      replayer->report.blockers = {"GraphCapture times nothing, so it takes Overlap::on"};
    }
    replayer->use(std::make_shared<Form>(branched ? branched : replayer->chain, false));
    return std::make_unique<Exec>(nullptr, options_, publish(std::move(replayer)));
#else
    return nullptr;
#endif
  }

 private:
  /// Of all that the scope made and is still alive, only gradients are known to be meant to last.
  static std::vector<Buffer> gradients_in(const Record& record) {
    std::unordered_set<const c10::StorageImpl*> storages;
    for (const Buffer& buffer : record.buffers) {
      for (const WeakTensor& owner : buffer.owners) {
        const auto tensor = buffer.origin == Origin::outside ? owner.lock() : nullptr;
        if (!tensor || !tensor->requires_grad() || !at::Tensor{tensor}.is_leaf()) continue;
        const at::Tensor& gradient = tensor->grad();
        if (gradient.defined() && gradient.has_storage()) {
          storages.insert(gradient.storage().unsafeGetStorageImpl());
        }
      }
    }
    std::vector<Buffer> found;
    for (const Buffer& buffer : record.buffers) {
      if (buffer.origin == Origin::local && storages.contains(buffer.id())) found.push_back(buffer);
    }
    return found;
  }

  std::thread::id thread_ = std::this_thread::get_id();
  Signature signature_;
  CaptureOptions options_;
  Workbench bench_;
#if REPRISE_HAS_CUDA
  std::optional<Session> session_;
#endif
  Tensors inputs_;
};

}  // namespace detail

/// Captures the code between `begin` and `finish`, which the caller has warmed up. Nothing runs.
/// An operator that a graph cannot repeat throws an `Exception`, and `finish` gives the same error.
/// Destroyed unfinished, it abandons the capture. It moves, but stays on its thread.
template <class In>
class GraphCapture {
  static constexpr bool valid = detail::require_bundle<In>();
  static_assert(valid || !valid);  // Makes the compiler evaluate it, which gives the diagnostic.

 public:
  /// Of the options only `overlap` and `overlap_memory` apply, and `automatic` means off.
  [[nodiscard]] static Result<GraphCapture> begin(const In& example, CaptureOptions options = {}) {
    return detail::attempt(Errc::capture_failed, "the capture could not begin", [&] {
      detail::Flat flat;
      detail::flatten(example, flat);
      Open open{new detail::OpenCapture{flat, &detail::paths_of<In>, std::move(options)}};
      detail::Tensors inputs = open->inputs();
      auto bundle = std::make_unique<In>(detail::unflatten<In>(inputs.data(), flat.extents));
      return GraphCapture{std::move(open), std::move(bundle)};
    });
  }

  /// The graph's input buffers: compute from these, not from the example.
  [[nodiscard]] const In& inputs() const {
    static const In none{};
    return inputs_ ? *inputs_ : none;
  }

  template <class Out>
  [[nodiscard]] auto finish(const Out& out) && {
    if constexpr (detail::require_output<Out>()) {
      detail::Flat flat;
      detail::flatten(out, flat);
      return finish_as<Out>(flat);
    } else {
      return Result<void>{};
    }
  }

  [[nodiscard]] Result<GraphExec<In, void>> finish() && { return finish_as<void>({}); }

 private:
  using Open = std::unique_ptr<detail::OpenCapture, detail::OpenCapture::Abandon>;

  GraphCapture(Open open, std::unique_ptr<In> inputs)
      : open_(std::move(open)), inputs_(std::move(inputs)) {}

  template <class Out>
  Result<GraphExec<In, Out>> finish_as(const detail::Flat& out) {
    if (!open_) return detail::moved_from("GraphCapture is finished or");
    if (!open_->on_own_thread()) {
      return detail::fail(Errc::invalid_state,
                          "a GraphCapture cannot be finished on another thread; finish it on the "
                          "one that began it");
    }
    const Open open = std::move(open_);
    return detail::attempt(Errc::capture_failed, "the capture failed", [&] {
      return GraphExec<In, Out>{open->finish(out, &detail::paths_of<Out>)};
    });
  }

  Open open_;
  std::unique_ptr<In> inputs_;
};

}  // namespace reprise
