#pragma once

// The descriptors of cuDNN's backend, from the cuDNN that libtorch has loaded. The few functions
// and constants used are declared here, since libtorch does not always come with cuDNN's headers.

#include <c10/cuda/CUDAStream.h>
#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "reprise/core/once.hpp"
#include "reprise/core/result.hpp"
#include "reprise/cuda/library.hpp"

namespace reprise::detail::cudnn {

// NOLINTBEGIN(performance-enum-size): cuDNN takes these as `int`.
enum class Kind : int {
  convolution = 1,
  configuration = 3,
  engine = 2,
  heuristics = 4,
  plan = 5,
  forward_operation = 10,
  weight_gradient_operation = 11,
  input_gradient_operation = 12,
  graph = 15,
  addresses = 16,
  tensor = 17,
};

enum class Type : int {
  handle = 0,
  dtype = 1,
  int64 = 3,
  float32 = 4,
  float64 = 5,
  pointer = 6,
  convolution_mode = 7,
  heuristics_mode = 8,
  numerical_note = 11,
  descriptor = 15,
  behavior_note = 19,
};

enum class Attribute : int {
  compute_dtype = 100,
  convolution_mode = 101,
  dilations = 102,
  window_strides = 103,
  padding_after = 104,
  padding_before = 105,
  spatial_dimensions = 106,
  heuristics_mode = 200,
  heuristics_graph = 201,
  heuristics_results = 202,
  engine = 300,
  plan_handle = 400,
  plan_configuration = 401,
  plan_workspace = 402,
  // The operations for the gradient of the input and of the weight have these six too, with
  // numbers that are 6 and 12 higher.
  alpha = 700,
  beta = 701,
  convolution = 702,
  weight = 703,
  input = 704,
  output = 705,
  graph_handle = 800,
  operations = 801,
  alignment = 900,
  dtype = 901,
  sizes = 902,
  strides = 903,
  id = 906,
  ids = 1000,
  addresses = 1001,
  workspace = 1003,
  numerical_notes = 1303,
  behavior_notes = 1305,
};
// NOLINTEND(performance-enum-size)

/// Calls the function `name`, and throws unless it succeeds.
template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  static const auto* const library = new SharedLibrary{loaded_library("libcudnn")};
  int (*function)(Arguments...) = nullptr;
  if (!*library || !library->bind(function, name))
    raise(Errc::library_not_found, "libtorch has not loaded cuDNN as a shared library");
  if (const int status = function(arguments...))
    raise(Errc::cuda_error, name, " gave status ", status);
}

/// A handle for the current stream. All threads share it, so use it under the `CaptureLock`.
inline void* handle() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  struct Handle {
    void* pointer = nullptr;
  };
  const Handle handle = once_per_process<Handle>(std::to_string(stream.device_index()), [] {
    Handle made;
    call("cudnnCreate", &made.pointer);
    return made;
  });
  call("cudnnSetStream", handle.pointer, stream.stream());
  return handle.pointer;
}

/// It keeps alive the descriptors that it refers to.
class Descriptor {
 public:
  explicit Descriptor(Kind kind) {
    void* made = nullptr;
    call("cudnnBackendCreateDescriptor", kind, &made);
    own_.reset(made,
               [](void* own) { quietly([&] { call("cudnnBackendDestroyDescriptor", own); }); });
  }

  [[nodiscard]] void* get() const { return own_.get(); }

  template <class T>
  Descriptor& set(Attribute attribute, Type type, const T& value, std::int64_t count = 1) {
    call("cudnnBackendSetAttribute", get(), attribute, type, count,
         static_cast<const void*>(&value));
    return *this;
  }
  Descriptor& set(Attribute attribute, c10::IntArrayRef numbers) {
    return set(attribute, Type::int64, numbers.front(), std::ssize(numbers));
  }
  Descriptor& set(Attribute attribute, const Descriptor& part) {
    return set(attribute, Type::descriptor, parts_->emplace_back(part).get());
  }

  Descriptor& finish() {
    call("cudnnBackendFinalize", get());
    return *this;
  }

  /// Up to `most` numbers or enumerators.
  template <class T>
  [[nodiscard]] std::vector<T> values(Attribute attribute, Type type, std::int64_t most) const {
    std::vector<T> found(most);
    found.resize(read(attribute, type, most, found.data()));
    return found;
  }

  /// Up to `most` descriptors of one `kind`.
  [[nodiscard]] std::vector<Descriptor> parts(Attribute attribute, Kind kind,
                                              std::int64_t most) const {
    std::vector<Descriptor> found;
    std::vector<void*> pointers;
    while (std::ssize(found) < most) {
      pointers.push_back(found.emplace_back(kind).get());
      found.back().parts_->push_back(*this);
    }
    const std::int64_t count =
        read(attribute, Type::descriptor, most, static_cast<void*>(pointers.data()));
    return {found.begin(), found.begin() + count};
  }

 private:
  std::int64_t read(Attribute attribute, Type type, std::int64_t most, void* into) const {
    std::int64_t count = 0;
    call("cudnnBackendGetAttribute", get(), attribute, type, most, &count, into);
    return std::min(count, most);
  }

  std::shared_ptr<std::vector<Descriptor>> parts_ = std::make_shared<std::vector<Descriptor>>();
  std::shared_ptr<void> own_;
};

}  // namespace reprise::detail::cudnn
