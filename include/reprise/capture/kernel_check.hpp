#pragma once

// Runs a generated kernel against the operators that it stands for, on memory of its own.

#include <ATen/ATen.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/capture/context.hpp"
#include "reprise/kernel/backend.hpp"
#include "reprise/program/passes.hpp"
#include "reprise/program/samples.hpp"
#include "reprise/program/source.hpp"

namespace reprise::detail {

/// Whether `a` and `b` have the same bits, except that a NaN may be any NaN.
inline bool same_numbers(const at::Tensor& a, const at::Tensor& b) {
  const auto bits = [](const at::Tensor& x) {
    const std::size_t size = x.element_size();
    return x.view(size == 8   ? at::kLong
                  : size == 4 ? at::kInt
                  : size == 2 ? at::kShort
                              : at::kByte);
  };
  if (at::equal(bits(a), bits(b))) return true;
  return a.is_floating_point() &&
         ((bits(a) == bits(b)) | (a.isnan() & b.isnan())).all().item<bool>();
}

class KernelCheck {
 public:
  explicit KernelCheck(CaptureContext& context) : context_(&context) {}

  /// Whether `kernel`, made for `launch`, computes what the operations of `group` do. The answer is
  /// kept for the process. The host waits.
  [[gnu::cold]] bool passes(const Program& program, const Group& group, const FusedLaunch& launch,
                            const DeviceFunction& kernel) {
    static auto* const verdicts =
        new std::unordered_map<std::uint64_t, bool>;  // Under the `CaptureLock`.
    auto key = address_of(&kernel);
    std::int64_t fewest = INT64_MAX;
    for (Loop& loop : group.loops()) {
      for (const std::int64_t size : loop.shape) key = mix(key, size);
      loop.for_each_view([&](const View& view) {
        for (const std::int64_t stride : view.strides) key = mix(key, stride);
      });
      fewest = std::min(fewest, loop.elements());
    }
    if (const auto known = verdicts->find(key); known != verdicts->end()) return known->second;

    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
    const int rounds = fewest < 64 ? 12 : 3;
    bool same = true;
    for (round_ = 0; same && round_ < rounds; ++round_) {
      same = run_round(program, group, launch, kernel);
    }
    return (*verdicts)[key] = same;
  }

 private:
  /// The samples repeat after this many elements, a prime.
  static constexpr std::int64_t period = 16381;

  /// The part of a storage that a region touches.
  struct Extent {
    Range range;
    at::ScalarType dtype;
    std::size_t number;
    Time last_use;
  };
  using Extents = std::map<const void*, Extent>;

  /// A copy of each storage, made and filled when it is first asked for. Two of these start equal.
  struct Memory {
    KernelCheck* check;
    const Extents* extents;
    std::map<const void*, at::Tensor> bytes{};

    std::uintptr_t address(const void* storage, std::uintptr_t original) {
      const Extent& extent = extents->at(storage);
      at::Tensor& copy = bytes[storage];
      if (!copy.defined()) copy = check->filled(extent);
      return address_of(copy.data_ptr()) + (original - extent.range.begin);
    }

    at::Tensor tensor(const Strided& of) {
      const auto options = at::device(check->context_->device()).dtype(of.dtype);
      if (of.range().empty()) return at::empty(of.sizes, options);
      at::Tensor made = at::for_blob(pointer_to(address(of.storage, of.address)), of.sizes)
                            .strides(of.strides)
                            .options(options)
                            .target_device(options.device())
                            .make_tensor();
      if (of.wrapped) made.unsafeGetTensorImpl()->set_wrapped_number(true);
      return made;
    }

    at::Tensor tensor(const Shape& shape, const View& view) {
      Strided of{view.storage, view.address, view.dtype, shape, view.strides};
      of.sizes.push_back(view.choices);
      of.strides.push_back(view.step);
      for (std::int64_t& stride : of.strides) stride /= view.item();
      return tensor(of);
    }
  };

  static Extents extents_of(const Program& program, const Region& region, std::size_t& count) {
    Extents extents;
    for (const Time now : region.operations) {
      for (const auto* values : {&program[now].call->arguments, &program[now].call->results}) {
        for (const CallArgument& value : *values) {
          for (const Strided& tensor : value.tensors) {
            Range range = tensor.range();
            if (range.empty()) continue;
            range.begin -= range.begin % 256;  // Kernels are chosen by alignment.
            Extent& extent =
                extents.try_emplace(tensor.storage, Extent{range, tensor.dtype, count++, now})
                    .first->second;
            extent.range = {std::min(extent.range.begin, range.begin),
                            std::max(extent.range.end, range.end)};
            extent.last_use = now;
          }
        }
      }
    }
    return extents;
  }

  at::Tensor filled(const Extent& extent) {
    const auto kind = static_cast<Sample>(round_ % 3);
    at::Tensor& samples = samples_[{extent.dtype, kind}];
    if (!samples.defined()) {
      samples =
          sample_values(extent.dtype, kind, 2 * period).view(at::kByte).to(context_->device());
    }
    const auto item = static_cast<std::int64_t>(c10::elementSize(extent.dtype));
    const auto size = static_cast<std::int64_t>(extent.range.size());
    const auto start = static_cast<std::int64_t>(mix(mix(1, extent.number), round_) % period);
    const at::Tensor bytes = context_->scratch(extent.range.size(), context_->device());
    std::int64_t done = std::min(size, period * item);
    bytes.narrow(0, 0, done).copy_(samples.narrow(0, start * item, done));
    for (; done < size; done *= 2) {
      const std::int64_t more = std::min(done, size - done);
      bytes.narrow(0, done, more).copy_(bytes.narrow(0, 0, more));
    }
    return bytes;
  }

  /// A wild index would end the process. Each chooses among at least two.
  void set_indices(const Program& program, const Region& region, Memory& memory) const {
    for (const Time now : region.operations) {
      if (const CallArgument* index = program[now].call->find("index")) {
        memory.tensor(index->tensors[0]).fill_(round_ % 2);
      }
    }
  }

  static void run_again(const Call& call, Memory& memory) {
    std::vector<c10::IValue> stack;
    for (const CallArgument& argument : call.arguments) {
      std::vector<at::Tensor> tensors;
      for (const Strided& tensor : argument.tensors) tensors.push_back(memory.tensor(tensor));
      stack.push_back(argument.list     ? c10::IValue{tensors}
                      : tensors.empty() ? argument.host
                                        : tensors[0]);
    }
    call.run(stack);
    for (std::size_t i = 0; i < call.results.size(); ++i) {
      if (!call.results[i].is_tensor() || call.results[i].tensors[0].range().empty()) continue;
      const at::Tensor place = memory.tensor(call.results[i].tensors[0]);
      if (place.data_ptr() != stack[i].toTensor().data_ptr()) place.copy_(stack[i].toTensor());
    }
  }

  bool run_round(const Program& program, const Group& group, const FusedLaunch& launch,
                 const DeviceFunction& kernel) {
    std::vector<Extents> extents;
    std::size_t count = 0;
    for (const Region& region : group.regions)
      extents.push_back(extents_of(program, region, count));
    std::vector<Memory> fused;
    std::vector<Loop> moved;
    for (std::size_t i = 0; i < extents.size(); ++i) {
      Memory& memory = fused.emplace_back(Memory{this, &extents[i]});
      set_indices(program, group.regions[i], memory);
      for (const Loop& loop : group.regions[i].loops) {
        moved.emplace_back(loop).for_each_view(
            [&](View& view) { view.address = memory.address(view.storage, view.address); });
      }
    }
    FusedLaunch here = plan_launch(moved);
    if (here.source != launch.source) return false;
    void* parameter = here.words.data();
    kernel.launch({here.blocks, elementwise_threads}, &parameter);

    for (std::size_t i = 0; i < extents.size(); ++i) {
      Memory plain{this, &extents[i]};
      set_indices(program, group.regions[i], plain);
      for (const Time now : group.regions[i].operations) {
        run_again(*program[now].call, plain);
        std::erase_if(plain.bytes, [&](const auto& entry) {
          return extents[i].at(entry.first).last_use <= now &&
                 !fused[i].bytes.contains(entry.first);
        });
      }
      for (const Loop& loop : group.regions[i].loops) {
        for (const Store& store : loop.stores) {
          if (!same_numbers(plain.tensor(loop.shape, store.view),
                            fused[i].tensor(loop.shape, store.view))) {
            return false;
          }
        }
      }
    }
    return true;
  }

  CaptureContext* context_;
  std::map<std::pair<at::ScalarType, Sample>, at::Tensor> samples_;
  int round_ = 0;
};

}  // namespace reprise::detail
