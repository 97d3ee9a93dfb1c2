// quantize MODEL DATA OUT: quantization-aware training on two workers.

#include <bitflock/bitflock.h>

#include <iostream>

int main(int count, char** words) {
  if (count != 4) {
    std::cerr << "usage: quantize MODEL DATA OUT (with bitflock " << bitflock::version() << ")\n";
    return 2;
  }
  bitflock::Job job;
  job.command = "qat";
  job.model = words[1];
  job.data = words[2];
  job.out = words[3];
  job.settings = {{"train.steps", "20"}};
  job.workers = 2;
  try {
    for (const auto& [name, value] : bitflock::run(job).metrics)
      std::cout << name << ' ' << value << '\n';
  } catch (const bitflock::Error& error) {
    std::cout << "not quantized: " << error.what() << '\n';
    return error.exit_status();
  }
}
