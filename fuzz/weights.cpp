// A safetensors file, or what torch.save wrote: an archive, or pickles in a row.

#include "bitflock/zoo/tensor_files.h"
#include "fuzz/harness.h"

void bitflock::fuzz::parse(std::string_view input) { parse_tensor_file(input); }
