#pragma once

// Streams, events and scopes, without the rest of the library.

#include "reprise/core/event.hpp"
#include "reprise/core/result.hpp"
#include "reprise/core/stream.hpp"
#include "reprise/core/stream_scope.hpp"
#include "reprise/cuda/backend.hpp"
