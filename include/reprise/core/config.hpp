#pragma once

/// 1 where graphs can be made: libtorch was built for CUDA and CUDA's headers are in reach.
/// Define it as 0 or 1 to decide for yourself, with the same value in every file of a program.
#ifndef REPRISE_HAS_CUDA
#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && __has_include(<cuda_runtime_api.h>) && \
    __has_include(<crt/host_defines.h>) && __has_include(<cublas_v2.h>) && !defined(USE_ROCM)
#define REPRISE_HAS_CUDA 1
#else
#define REPRISE_HAS_CUDA 0
#endif
#endif

/// Marks the functions through which the typed shells reach the rest. With
/// REPRISE_SEPARATE_COMPILATION only <reprise/impl.hpp> defines them, and the tag shows in the
/// linker's message if that is missing. None takes or gives a `Result`, whose type depends on each
/// file's C++ standard.
#ifdef REPRISE_SEPARATE_COMPILATION
#define REPRISE_DECL __attribute__((abi_tag("defined_by_reprise_impl_hpp")))
#else
#define REPRISE_DECL inline
#endif

#define REPRISE_VERSION_MAJOR 0
#define REPRISE_VERSION_MINOR 3
#define REPRISE_VERSION_PATCH 0
