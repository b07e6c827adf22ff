// Tensor cores and asynchronous copies, with the layouts that NVIDIA's PTX ISA gives for them.
// An asynchronous instruction visits its memory when it is issued and again when it is waited for.
// Only then does its result appear, so a missing wait gives wrong values. Part of emulator_runtime.cpp.
#include <deque>
#include <functional>

namespace {
typedef std::vector<std::function<void()>> Group;
struct Pending { Group open; std::deque<Group> committed; };

Pending pending[MOST_THREADS];
uint32_t offered[2][MOST_THREADS][8];
int turns[MOST_THREADS];

void forget_what_runs() {
  for (int n = 0; n < MOST_THREADS; n++) pending[n] = {}, turns[n] = 0;
}

void leave_nothing_running() {
  Pending& own = pending[current];
  if (!own.open.empty() || !own.committed.empty()) fail("a thread ends with work in flight");
}

char* shared_at(uint32_t address) { return dynamic_shared + (address - DYNAMIC_START); }

float number(Matrix type, uint16_t bits) {
  if (type == FLOAT16) return __builtin_bit_cast(_Float16, bits);
  return __builtin_bit_cast(float, (uint32_t)bits << 16);
}

uint16_t rounded(Matrix type, float value) {
  if (type == FLOAT16) return __builtin_bit_cast(uint16_t, (_Float16)value);
  uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Every lane of the warp offers some of its registers. Gives those of lane 0.
uint32_t (*exchanged(void** x, int count))[8] {
  int turn = turns[current]++ % 2;
  for (int n = 0; n < count; n++) offered[turn][current][n] = *(uint32_t*)x[n];
  emulator_shuffle(0, 0);
  return offered[turn] + current / WARP * WARP;
}

// Lane 4 g + t has, in register r of a left operand, row g + 8 (r % 2) from column 2 t + 8 (r / 2).
float left_element(uint32_t (*lanes)[8], Matrix type, int row, int k) {
  return number(type, lanes[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2] >> k % 2 * 16);
}

// Result n of lane 4 g + t.
int result_row(int n) { return current % WARP / 4 + n / 2 * 8; }
int result_column(int n) { return current % 4 * 2 + n % 2; }
}  // namespace

extern "C" {
uint32_t ptx_pack(Matrix type, float high, float low) {
  return (uint32_t)rounded(type, high) << 16 | rounded(type, low);
}

void ptx_copy(uint32_t address, const void* from, int size, uint32_t read) {
  char* to = shared_at(address);
  if (read > (uint32_t)size || (read && (uintptr_t)from % size)) fail("a copy is misaligned");
  for (uint32_t n = 0; n < read; n += size == 4 ? 4 : 2) visit((char*)from + n, size == 4 ? 4 : 2, READ);
  visit(to, size, WRITE);
  memset(to, 0x4b, size);
  pending[current].open.push_back([=] {
    visit(to, size, WRITE);
    memcpy(memset(to, 0, size), from, read);
  });
}

void ptx_commit() {
  Pending& own = pending[current];
  own.committed.push_back(std::move(own.open));
  own.open.clear();
}

void ptx_wait(int left) {
  for (auto& groups = pending[current].committed; (int)groups.size() > left; groups.pop_front())
    for (auto& finish : groups.front()) finish();
}

// Lanes 8 m to 8 m + 7 give the rows of matrix m. Lane 4 g + t gets row g from column 2 t.
void ptx_ldmatrix(void** x, bool transposed) {
  visit(shared_at(*(uint32_t*)x[4]), 16, READ);
  auto lanes = exchanged(x + 4, 1);
  for (int m = 0, g = current % WARP / 4; m < 4; m++) {
    uint16_t pair[2];
    for (int n = 0; n < 2; n++) {
      int column = current % 4 * 2 + n;
      pair[n] = ((uint16_t*)shared_at(lanes[8 * m + (transposed ? column : g)][0]))[transposed ? g : column];
    }
    memcpy(x[m], pair, 4);
  }
}

// Lane 4 g + t has, in register r of the right operand, column g from row 2 t + 8 r.
void ptx_mma(void** x, int depth, Matrix type) {
  int left = depth / 4, right = depth / 8;
  auto lanes = exchanged(x + 4, left + right);
  for (int n = 0; n < 4; n++) {
    float sum = *(float*)x[4 + left + right + n];
    for (int k = 0; k < depth; k++) {
      uint32_t word = lanes[result_column(n) * 4 + k % 8 / 2][left + k / 8];
      sum += left_element(lanes, type, result_row(n), k) * number(type, word >> k % 2 * 16);
    }
    *(float*)x[n] = sum;
  }
}
}
