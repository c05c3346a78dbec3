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

#define REPRISE_VERSION_MAJOR 0
#define REPRISE_VERSION_MINOR 1
#define REPRISE_VERSION_PATCH 0
