#pragma once

#include <ATen/core/class_type.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

// Declared only: a program that names a module has included its header, which is a large one.
namespace torch::nn {
class Module;
template <class Contained>
class ModuleHolder;
}  // namespace torch::nn

namespace reprise {

/// A `torch::nn::Module`, however it is held, or a TorchScript module. A `torch::nn::Module` given
/// by reference must outlive its user.
class ModuleRef {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::derived_from<torch::nn::Module> M>
  ModuleRef(std::shared_ptr<M> module) : module_(std::move(module)), walk_(&walk_module<M>) {}

  template <class M>
  ModuleRef(const torch::nn::ModuleHolder<M>& holder)
      : ModuleRef(holder.is_empty() ? nullptr : holder.ptr()) {}

  template <std::derived_from<torch::nn::Module> M>
  ModuleRef(const M& module)
      : ModuleRef(std::shared_ptr<const M>{std::shared_ptr<void>{}, &module}) {}

  template <class M>
    requires requires(const M& module) { module._ivalue(), module.is_training(); }
  ModuleRef(const M& script) {
    add_script(script._ivalue());
  }
  // NOLINTEND(google-explicit-constructor)

  template <std::derived_from<torch::nn::Module> M>
  ModuleRef(const M&&) = delete;

  /// Null for a TorchScript module.
  [[nodiscard]] const torch::nn::Module* get() const noexcept { return module_.get(); }

  /// For reprise's own use, as are the next two.
  [[nodiscard]] bool is_null() const noexcept { return !module_ && scripts_.empty(); }

  /// Calls `add` with the `train()` flag of the module and of each one beneath it.
  void for_each_mode(c10::function_ref<void(bool)> add) const {
    if (module_) walk_(*module_, add, nullptr);
    for (const auto& [object, flag] : scripts_) {
      if (flag) add(object->getSlot(*flag).toBool());
    }
  }

  /// The parameters and buffers.
  [[nodiscard]] std::vector<at::Tensor> tensors() const {
    std::vector<at::Tensor> found;
    if (module_) walk_(*module_, [](bool) {}, &found);
    for (const auto& script : scripts_) {
      for (const c10::IValue& slot : script.object->slots()) {
        if (slot.isTensor()) found.push_back(slot.toTensor());
      }
    }
    return found;
  }

 private:
  struct Script {
    c10::intrusive_ptr<c10::ivalue::Object> object;
    std::optional<std::size_t> flag;  ///< Freezing removes it.
  };

  template <class M, class Base = std::conditional_t<true, torch::nn::Module, M>>
  static void walk_module(const torch::nn::Module& root, c10::function_ref<void(bool)> add,
                          std::vector<at::Tensor>* tensors) {
    const Base& module = root;
    if (tensors != nullptr) {
      *tensors = module.parameters();
      for (const at::Tensor& buffer : module.buffers()) tensors->push_back(buffer);
      return;
    }
    add(module.is_training());
    for (const auto& child : module.children()) walk_module<M>(*child, add, nullptr);
  }

  void add_script(const c10::intrusive_ptr<c10::ivalue::Object>& object) {
    scripts_.push_back({object, object->type()->findAttributeSlot("training")});
    for (const c10::IValue& slot : object->slots()) {
      if (slot.isModule()) add_script(slot.toObject());
    }
  }

  std::shared_ptr<const torch::nn::Module> module_;
  void (*walk_)(const torch::nn::Module&, c10::function_ref<void(bool)>,
                std::vector<at::Tensor>*) = nullptr;
  std::vector<Script> scripts_;
};

}  // namespace reprise
