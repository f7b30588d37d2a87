// Loads and runs seeded mutations of the model files that it is given, for the sanitizers to watch.
// Arguments: how many, a file to write them to, and the originals. It prints how each one ended.
#include <mpiinfer.h>

#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <vector>

namespace {

std::mt19937 generator(0);

size_t below(size_t limit) { return generator() % limit; }

void mutate(std::string& bytes) {
  constexpr int32_t EDGES[] = {INT32_MIN, -1, 65536, 65537, 8192, 0x7F800000, INT32_MAX};
  const size_t at = below(bytes.size() / 4) * 4, other = below(bytes.size() / 4) * 4;
  int32_t word;
  std::memcpy(&word, &bytes[at], 4);
  switch (below(12)) {
    case 0: bytes.resize(at + 4); return;
    case 1: bytes.insert(at, bytes.substr(other, 4 * below(12))); return;
    case 2: bytes.erase(at + 4, 4 * below(12)); return;
    case 3: word ^= 1u << below(32); break;
    case 4: word = EDGES[below(std::size(EDGES))]; break;
    case 5: word = uint32_t(word) + 1; break;
    case 6: word = uint32_t(word) - 1; break;
    default: word = below(24);
  }
  std::memcpy(&bytes[at], &word, 4);
}

// A true size and checksum take the mutation past the first checks.
void seal(std::string& bytes) {
  const uint64_t size = bytes.size();
  if (size < 24) return;
  std::memcpy(&bytes[16], &size, 8);
  uint32_t crc = ~0u;
  for (size_t at = 16; at < size; ++at) {
    crc ^= uint8_t(bytes[at]);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0xEDB88320;
  }
  crc = ~crc;
  std::memcpy(&bytes[12], &crc, 4);
}

void use(const mpiinfer_model* model) {
  const size_t count = 1 + below(20);
  const std::vector<float> rows(count * mpiinfer_inputs(model), 0.5f * below(2));
  std::vector<float> scores(count * mpiinfer_outputs(model));
  std::vector<int32_t> classes(count);
  const bool failed = mpiinfer_scores(model, rows.data(), count, scores.data());
  mpiinfer_classify(model, rows.data(), count, classes.data());
  std::vector<float> jacobian(scores.size() * mpiinfer_wrt_count(model));
  mpiinfer_jacobian(model, rows.data(), count, scores.data(), jacobian.data());
  const char* label = mpiinfer_label(model, classes[0]);
  std::printf("%s %zu\n", failed ? "failed" : "ran", std::strlen(label));
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::string> originals;
  for (int i = 3; i < argc; ++i) {
    std::ifstream file(argv[i], std::ios::binary);
    originals.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  for (int left = std::stoi(argv[1]); left > 0; --left) {
    std::string bytes = originals[below(originals.size())];
    for (size_t changes = 1 + below(3); changes > 0; --changes) mutate(bytes);
    if (below(20)) seal(bytes);
    std::remove(argv[2]);
    std::ofstream(argv[2], std::ios::binary) << bytes;
    mpiinfer_model* model;
    if (mpiinfer_load(argv[2], &model))
      std::puts(mpiinfer_last_error());
    else
      use(model);
    mpiinfer_free(model);
  }
}
