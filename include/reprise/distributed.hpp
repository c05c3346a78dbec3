#pragma once

// Data-parallel training over c10d.

#include "reprise/train.hpp"
#include "reprise/train/backends.hpp"
#include "reprise/train/group.hpp"
