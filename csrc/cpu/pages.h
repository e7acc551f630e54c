#pragma once

#include "binding.h"

namespace sb {

// Asks Linux to back memory that has not been written yet with 2 MiB pages, as NumPy does. Faulting a large, fresh
// buffer in by small pages takes longer than computing its values. It is only advice.
void advise_huge_pages(const void* data, Index bytes);

}  // namespace sb
