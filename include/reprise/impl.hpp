#pragma once

// With REPRISE_SEPARATE_COMPILATION defined everywhere, exactly one file of the program includes
// this, and the others compile only the typed shells.

#ifndef REPRISE_SEPARATE_COMPILATION
#error \
    "<reprise/impl.hpp> needs REPRISE_SEPARATE_COMPILATION, defined for every file of the program"
#endif

#include "reprise/graph/impl.hpp"
#include "reprise/kernel/elementwise_impl.hpp"
#include "reprise/kernel/typed_kernel_impl.hpp"
#include "reprise/train/optimizers.hpp"
#include "reprise/train/trainer.hpp"
#include "reprise/train/update_kernel.hpp"

template class reprise::detail::Fused<reprise::detail::SgdRule>;
template class reprise::detail::Fused<reprise::detail::AdamRule>;
template class reprise::detail::Fused<reprise::detail::AdamWRule>;
