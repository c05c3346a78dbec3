#pragma once

// Streams, bundles, capture, replay, graphed and check.

#include "reprise/core/bundle.hpp"
#include "reprise/core/result.hpp"
#include "reprise/graph/capture.hpp"
#include "reprise/graph/control_flow.hpp"
#include "reprise/graph/eagerly.hpp"
#include "reprise/graph/graph_capture.hpp"
#include "reprise/graph/graph_exec.hpp"
#include "reprise/graph/graphed.hpp"
#include "reprise/stream.hpp"
