#include "library.hpp"

libraries::Library libraries::ENTRY() { return this_copy(); }
