#pragma once

// Products by the cuBLASLt that libtorch has loaded, with a choice of algorithm.

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cuda/library.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/program/library_form.hpp"

namespace reprise::detail {

/// Throws where libtorch has cuBLASLt linked in.
template <class Function>
Function* blas_lt_function(const char* name) {
  static const auto* const library = new SharedLibrary{loaded_library("libcublasLt")};
  Function* function = nullptr;
  if (!*library || !library->bind(function, name))
    raise(Errc::library_not_found, "libtorch has not loaded cuBLASLt as a shared library");
  return function;
}

#define REPRISE_BLAS_LT(name, ...)                                                   \
  if (const int status =                                                             \
          blas_lt_function<decltype(cublasLt##name)>("cublasLt" #name)(__VA_ARGS__)) \
  raise(Errc::cuda_error, "cublasLt" #name " gave status ", status)

/// cuBLASLt's matrices have columns where libtorch's have rows, so it computes the transpose.
class LtProduct {
 public:
  [[gnu::cold]] LtProduct(const Call& call, const Strided& out,
                          LibraryForm::Activation activation) {
    const auto [left_at, right_at] = factors_of(call);
    const CallArgument* beta = call.find("beta");
    wide_ = out.dtype == at::kDouble;
    alpha_ = beta != nullptr ? call.find("alpha")->number().toDouble() : 1;
    beta_ = beta != nullptr ? beta->number().toDouble() : 0;
    const Strided& added = beta_ != 0 ? call.arguments[0].tensors[0] : out;
    const bool bias = beta_ == 1 && is_bias(added, out);
    if (bias) beta_ = 0;
    REPRISE_BLAS_LT(MatmulDescInit_internal, &product_, sizeof product_,
                    wide_                                  ? CUBLAS_COMPUTE_64F
                    : call.tf32 && out.dtype == at::kFloat ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                           : CUBLAS_COMPUTE_32F,
                    wide_ ? CUDA_R_64F : CUDA_R_32F);
    set(CUBLASLT_MATMUL_DESC_TRANSA, describe(0, call.arguments[right_at].tensors[0]));
    set(CUBLASLT_MATMUL_DESC_TRANSB, describe(1, call.arguments[left_at].tensors[0]));
    describe(2, bias ? out : added);
    describe(3, out);
    std::uint32_t epilogue = bias ? CUBLASLT_EPILOGUE_BIAS : 0;
    if (activation == LibraryForm::Activation::relu) epilogue |= CUBLASLT_EPILOGUE_RELU;
    if (activation == LibraryForm::Activation::tanh_gelu) epilogue |= CUBLASLT_EPILOGUE_GELU;
    if (epilogue != 0) set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    if (bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointer_to(bias_ = added.address));
  }

  /// Those that add in a fixed order, and keep partial sums as wide as they compute them.
  [[gnu::cold]] std::vector<Algorithm> algorithms(std::size_t workspace) {
    cublasLtMatmulPreferenceOpaque_t wishes{};
    const auto wish = [&](int attribute, const auto& value) {
      REPRISE_BLAS_LT(MatmulPreferenceSetAttribute, &wishes,
                      static_cast<cublasLtMatmulPreferenceAttributes_t>(attribute), &value,
                      sizeof value);
    };
    REPRISE_BLAS_LT(MatmulPreferenceInit_internal, &wishes, sizeof wishes);
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace);
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (int i = 0; i < 4; ++i) {
      // An epilogue loads the bias as widely as it loads what is added and stores the result.
      const std::uintptr_t starts = address_of(addresses_.at(i)) | (i >= 2 ? bias_ : 0) | 16U;
      wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i,
           static_cast<std::uint32_t>(starts & -starts));
    }
    std::array<cublasLtMatmulHeuristicResult_t, 8> found{};
    int count = 0;
    REPRISE_BLAS_LT(MatmulAlgoGetHeuristic, handle_, &product_, layouts_.data(), &layouts_[1],
                    &layouts_[2], &layouts_[3], &wishes, static_cast<int>(found.size()),
                    found.data(), &count);
    std::vector<Algorithm> all(static_cast<std::size_t>(count));
    for (std::size_t i = 0; i < all.size(); ++i)
      all[i] = {std::bit_cast<decltype(Algorithm::id)>(found.at(i).algo),
                found.at(i).workspaceSize};
    return all;
  }

  /// On the current stream, with a workspace from libtorch's allocator.
  void enqueue(const Algorithm& algorithm) {
    const std::array<float, 2> narrow{static_cast<float>(alpha_), static_cast<float>(beta_)};
    const auto id = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm.id);
    const c10::DataPtr workspace =
        c10::cuda::CUDACachingAllocator::get()->allocate(algorithm.workspace);
    REPRISE_BLAS_LT(Matmul, handle_, &product_,
                    wide_ ? static_cast<const void*>(&alpha_) : narrow.data(), addresses_[0],
                    layouts_.data(), addresses_[1], &layouts_[1],
                    wide_ ? static_cast<const void*>(&beta_) : &narrow[1], addresses_[2],
                    &layouts_[2], addresses_[3], &layouts_[3], &id, workspace.get(),
                    algorithm.workspace, c10::cuda::getCurrentCUDAStream());
  }

 private:
  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, const Value& value) {
    REPRISE_BLAS_LT(MatmulDescSetAttribute, &product_, attribute, static_cast<const void*>(&value),
                    sizeof value);
  }

  cublasOperation_t describe(std::size_t index, const Strided& matrix) {
    const bool transposed = !pitch_of(matrix);
    cublasLtMatrixLayoutOpaque_t* layout = &layouts_.at(index);
    addresses_.at(index) = pointer_to(matrix.address);
    REPRISE_BLAS_LT(MatrixLayoutInit_internal, layout, sizeof *layout,
                    at::cuda::ScalarTypeToCudaDataType(matrix.dtype),
                    matrix.sizes.end()[transposed ? -2 : -1],
                    matrix.sizes.end()[transposed ? -1 : -2], pitch_of(matrix, transposed).value());
    if (matrix.sizes.size() > 2) {
      const auto count = static_cast<std::int32_t>(matrix.sizes[0]);
      REPRISE_BLAS_LT(MatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                      sizeof count);
      REPRISE_BLAS_LT(MatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                      matrix.strides.data(), sizeof(std::int64_t));
    }
    return transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  }

  /// Asking for it on the capture stream would make libtorch allocate a workspace there.
  cublasLtHandle_t handle_ = at::cuda::getCurrentCUDABlasLtHandle();
  cublasLtMatmulDescOpaque_t product_{};
  /// Of the two factors, what is added, and the result.
  std::array<cublasLtMatrixLayoutOpaque_t, 4> layouts_{};
  std::array<void*, 4> addresses_{};
  std::uintptr_t bias_ = 0;
  double alpha_;
  double beta_;
  bool wide_;
};

#undef REPRISE_BLAS_LT

}  // namespace reprise::detail
