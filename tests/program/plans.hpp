#pragma once

// The program of a body that runs on the CPU, after all the passes that plan kernels for Hopper.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "program/interpreter.hpp"
#include "program/restated.hpp"
#include "reprise/program/planning.hpp"

namespace test::fast_programs {

/// Has the CPU's allocator behave like that of a GPU: it hands out the block that was freed last.
class Recycling final : c10::Allocator {
 public:
  Recycling() {
    current() = this;
    c10::SetCPUAllocator(this);
  }
  Recycling(Recycling&&) = delete;
  ~Recycling() override { c10::SetCPUAllocator(real_); }

 private:
  static constexpr std::size_t granule = 512;

  static Recycling*& current() {
    static Recycling* only = nullptr;
    return only;
  }

  static void give_back(void* block) {
    current()->free_[current()->sizes_.at(block)].push_back(block);
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    const std::size_t size = ((bytes / granule) + 1) * granule;
    std::vector<void*>& free = free_[size];
    if (free.empty()) {
      const std::uintptr_t start =
          address_of(owned_.emplace_back(real_->allocate(size + granule)).get());
      free.push_back(pointer_to((start + granule - 1) / granule * granule));
      sizes_[free.back()] = size;
    }
    void* const block = free.back();
    free.pop_back();
    return {block, block, give_back, at::kCPU};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return give_back; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  c10::Allocator* real_ = c10::GetCPUAllocator();
  std::vector<c10::DataPtr> owned_;
  std::map<std::size_t, std::vector<void*>> free_;
  std::map<void*, std::size_t> sizes_;
};

struct Plans {
  explicit Plans(const std::function<Tensor()>& body) {
    const Recycling recycling;
    const Program captured = with_blank_operations(test::Lifter::program_of(body), hopper);
    const std::vector<Means> means(captured.size(), Means::generated);
    plain = captured;
    SpareMemory spare{0};
    add_index_lists(plain, means, {hopper}, spare);
    plain = restated(plain, means, {hopper});
    find_last_uses(plain);
    plan = planned(captured, means, {{hopper}});
  }

  [[nodiscard]] std::string text() const { return test::outline(plan.program, plan.schedule); }

  /// Whether the schedule, at its real addresses, leaves what the program does.
  [[nodiscard]] bool is_right(const Schedule& schedule) const {
    std::set<const void*> homeless;
    const Schedule real = placed(plan.program, schedule, plan.renaming, homeless).value();
    const auto is_real = [&](const Group& group) {
      const auto is_renamed = [&](Range range) {
        return std::ranges::any_of(plan.renaming,
                                   [&](auto& each) { return each.range.overlaps(range); });
      };
      const Task task = group.task(plan.program);
      return std::ranges::none_of(task.reads, is_renamed) &&
             std::ranges::none_of(task.writes, is_renamed);
    };
    return std::ranges::all_of(real, is_real) &&
           test::Interpreter{plain}.run(real, false) == test::Interpreter{plain}.run();
  }

  Program plain;
  Planned plan;
};

}  // namespace test::fast_programs
