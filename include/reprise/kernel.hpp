#pragma once

// Kernels compiled at run time: Elementwise and Kernel.

#include "reprise/core/result.hpp"
#include "reprise/kernel/elementwise.hpp"
#include "reprise/kernel/launch_config.hpp"
#include "reprise/kernel/typed_kernel.hpp"

#ifndef REPRISE_SEPARATE_COMPILATION
#include "reprise/kernel/elementwise_impl.hpp"
#include "reprise/kernel/typed_kernel_impl.hpp"
#endif
