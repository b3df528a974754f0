#pragma once

#include <stdexcept>

namespace headrace {

// Checks what a caller passed in. Python sees a failure as ValueError.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

}  // namespace headrace
