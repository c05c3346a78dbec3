#pragma once

// The program of a body that runs on the CPU, where one node stands for each operator.

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "reprise/program/lift.hpp"
#include "reprise/program/passes.hpp"
#include "reprise/trace/recorder.hpp"

namespace test {

/// Such as "[mul add] sum", where the brackets are one generated kernel.
inline std::string outline(const reprise::detail::Program& program,
                           const reprise::detail::Schedule& schedule) {
  std::string text;
  for (const reprise::detail::Group& group : schedule) {
    std::string names;
    for (const std::string& name : group.names(program))
      names += (names.empty() ? "" : " ") + name.substr(6);
    text += (text.empty() ? "" : " ") + (group.generated ? "[" + names + "]" : names);
  }
  return text;
}

/// Keeps the CPU's allocator from using a block again, as a capture does.
struct Distinct {
  struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(std::size_t bytes) override {
      void* const block = blocks.emplace_back(real->allocate(bytes)).get();
      return {block, block, raw_deleter(), at::kCPU};
    }
    [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
      return c10::detail::deleteNothing;
    }
    void copy_data(void* to, const void* from, std::size_t bytes) const override {
      default_copy_data(to, from, bytes);
    }
    c10::Allocator* real = c10::GetCPUAllocator();
    std::vector<c10::DataPtr> blocks;
  } allocator;

  Distinct() { c10::SetCPUAllocator(&allocator); }
  Distinct(Distinct&&) = delete;
  ~Distinct() { c10::SetCPUAllocator(allocator.real); }
};

class Lifter final : public reprise::detail::Hooks {
 public:
  /// What the body returns stays alive.
  static reprise::detail::Program program_of(const std::function<at::Tensor()>& body) {
    using namespace reprise::detail;
    Lifter self;
    self.recorder_ = std::make_shared<Recorder>(at::kCPU, self, OnObstacle::note);
    at::Tensor result;
    {
      const RecordingScope scope{self.recorder_};
      result = body();
    }
    self.note_frees();
    const Record record = self.recorder_->finish();
    Topology chain{self.nodes_};
    for (NodeId node = 1; node < chain.nodes; ++node) chain.edges.push_back({node - 1, node});
    const Attribution attribution =
        attribute(chain, std::vector<bool>(chain.nodes, true), record, self.spans_);
    Program program = lift(chain, record, self.spans_, attribution, std::move(self.log_).finish(),
                           [](void* handle) { return static_cast<NodeId>(address_of(handle)); });
    find_last_uses(program);
    return program;
  }

 private:
  using Step = reprise::detail::Step;

  at::Generator stand_in_for(const at::Generator& source) override { return source; }
  [[nodiscard]] bool logs_calls() const override { return true; }
  [[nodiscard]] bool has_rule(const reprise::detail::OperatorFacts& facts) const override {
    return reprise::detail::has_rule(facts.name);
  }

  [[nodiscard]] reprise::detail::Frontier frontier() const {
    if (nodes_ == 0) return {};
    return {reprise::detail::pointer_to(nodes_ - 1)};
  }

  void note_frees() {
    const auto& buffers = recorder_->record().buffers;
    freed_.resize(buffers.size());
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (freed_[i] || !buffers[i].storage.expired()) continue;
      freed_[i] = true;
      if (buffers[i].origin == reprise::detail::Origin::local) log_.on_free(buffers[i].range);
    }
    // Those of the step before may have been used again within it.
    for (const auto& buffer : buffers) {
      if (!buffer.storage.expired()) log_.on_allocation(buffer.range);
    }
  }

  void begin_step(c10::Stream /*stream*/) override {
    note_frees();
    log_.begin_step(spans_.size(), frontier());
    spans_.emplace_back();
    if (nodes_ > 0) spans_.back().before.push_back(nodes_ - 1);
  }

  /// The CPU's kernels call further operators, and the GPU's do not.
  void begin_call(const Step& step, const std::shared_ptr<reprise::detail::Call>& call,
                  bool view) override {
    const bool opaque = reprise::detail::has_any_of(step.name, {"sum", "amax", "mm", "mean"});
    if (depth_ > 0 || call || opaque) ++depth_;
    if (depth_ <= 1) log_.begin_call(step, frontier(), call, view);
  }

  void end_call(const Step& step, const c10::ArrayRef<c10::IValue>* results) override {
    if (depth_ == 1) ++nodes_;
    if (depth_ <= 1) log_.end_call(step, frontier(), results, at::kCPU);
    if (depth_ > 0) --depth_;
    for (std::size_t i = 0; results != nullptr && depth_ == 0 && i < results->size(); ++i) {
      if ((*results)[i].isTensor() && (*results)[i].toTensor().defined())
        made_.push_back(reprise::detail::range_of((*results)[i].toTensor()));
    }
  }

  std::optional<reprise::detail::Obstacle> end_step(Step& step) override {
    // On a GPU the allocator tells of these.
    step.writes.insert(step.writes.end(), made_.begin(), made_.end());
    made_.clear();
    log_.end_step(frontier());
    if (nodes_ > 0) spans_.back().after.push_back(nodes_ - 1);
    return std::nullopt;
  }

  std::shared_ptr<reprise::detail::Recorder> recorder_;
  reprise::detail::CallLog log_;
  std::vector<reprise::detail::Span> spans_;
  std::vector<reprise::detail::Range> made_;
  std::vector<bool> freed_;
  reprise::detail::NodeId nodes_ = 0;
  int depth_ = 0;
};

}  // namespace test
