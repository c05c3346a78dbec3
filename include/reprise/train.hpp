#pragma once

// Optimizers that are safe to capture, and the whole training step as one graph.

#include "reprise/reprise.hpp"
#include "reprise/train/optimizers.hpp"
#include "reprise/train/options.hpp"
#include "reprise/train/step.hpp"
