#pragma once

// Results, bundles and GraphExec, for a file that only calls graphs which another one has captured.

#include "reprise/graph/graph_exec.hpp"
