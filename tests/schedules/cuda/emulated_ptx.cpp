// Tensor cores and asynchronous copies, with the layouts that NVIDIA's PTX ISA gives for them.
// An asynchronous instruction visits its memory when it is issued and again when it is waited for.
// Only then does its result appear, so a missing wait gives wrong values. Part of emulator_runtime.cpp.
#include <deque>
#include <functional>

namespace {
typedef std::vector<std::function<void()>> Group;
struct Pending { Group open; std::deque<Group> committed; };

Pending pending[MOST_THREADS][2];
uint32_t offered[2][MOST_THREADS][8];
int turns[MOST_THREADS];
std::vector<char*> unpublished[MOST_THREADS];  // copies that a wgmma may not read yet
bool is_unpublished[sizeof dynamic_shared / 16];

void forget_what_runs() {
  for (int n = 0; n < MOST_THREADS; n++)
    pending[n][COPIES] = pending[n][PRODUCTS] = {}, turns[n] = 0, unpublished[n].clear();
  memset(is_unpublished, 0, sizeof is_unpublished);
}

void leave_nothing_running() {
  for (Pending& queue : pending[current])
    if (!queue.open.empty() || !queue.committed.empty()) fail("a thread ends with work in flight");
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
int result_row(int n) { return current % WARP / 4 + n / 2 % 2 * 8; }
int result_column(int n) { return current % 4 * 2 + n % 2 + n / 4 * 8; }

// A descriptor's 128-byte swizzle. In elements, with T = 8, the canonical layouts are
// ((8, m), (T, 2)) : ((8 T, stride), (1, T)), and transposed ((T, 8, m), (8, k)) : ((1, T, leading), (8 T, stride)).
char* described(uint64_t descriptor, bool transposed, int side, int k) {
  if (descriptor >> 46 != 1 << 16) fail("a descriptor does not ask for the 128-byte swizzle");
  uint32_t start = (descriptor & 0x3fff) << 4;
  uint32_t leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  if (start >> 7 & 7) fail("a descriptor starts within a swizzle's pattern");
  uint32_t at = transposed ? start + side % 64 * 2 + side / 64 * leading + k % 8 * 128 + k / 8 * stride
                           : start + side % 8 * 128 + side / 8 * stride + k * 2;
  return shared_at(at ^ (at >> 7 & 7) << 4);
}

// The hardware reads for the whole warpgroup. Here its threads share out the chunks.
void visit_described(uint64_t descriptor, bool transposed, int sides) {
  for (int n = current % 128; n < 2 * sides; n += 128) {
    char* chunk = transposed ? described(descriptor, true, n / 16 * 8, n % 16)
                             : described(descriptor, false, n / 2, n % 2 * 8);
    visit(chunk, 16, READ);
    if (is_unpublished[(chunk - dynamic_shared) / 16]) fail("a wgmma reads a copy without a fence");
  }
}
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
  pending[current][COPIES].open.push_back([=] {
    visit(to, size, WRITE);
    memcpy(memset(to, 0, size), from, read);
    unpublished[current].push_back(to);
    is_unpublished[(to - dynamic_shared) / 16] = true;
  });
}

void ptx_publish() {
  for (char* chunk : unpublished[current]) is_unpublished[(chunk - dynamic_shared) / 16] = false;
  unpublished[current].clear();
}

void ptx_commit(Queue queue) {
  Pending& own = pending[current][queue];
  own.committed.push_back(std::move(own.open));
  own.open.clear();
}

void ptx_wait(Queue queue, int left) {
  for (auto& groups = pending[current][queue].committed; (int)groups.size() > left; groups.pop_front())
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

// Warp w of the four has rows 16 w to 16 w + 15.
void ptx_wgmma(void** x, int columns, Matrix type, int left_transposed, bool right_transposed) {
  int count = columns / 2, operands = left_transposed == IN_REGISTERS ? 4 : 1;
  uint64_t left = operands == 1 ? *(uint64_t*)x[count] : 0, right = *(uint64_t*)x[count + operands];
  bool adds = *(uint32_t*)x[count + operands + 1];
  auto lanes = exchanged(x + count, operands);
  std::vector<float> rows(32);
  for (int n = 0; n < 32 && !left; n++) rows[n] = left_element(lanes, type, result_row(n / 16 * 2), n % 16);
  auto visit_operands = [=] {
    if (left) visit_described(left, left_transposed, 64);
    visit_described(right, right_transposed, columns);
  };
  visit_operands();
  pending[current][PRODUCTS].open.push_back([=, sums = std::vector<void*>(x, x + count)]() mutable {
    visit_operands();
    for (int n = 0; n < 32 && left; n++) {
      int row = current / WARP % 4 * 16 + result_row(n / 16 * 2);
      rows[n] = number(type, *(uint16_t*)described(left, left_transposed, row, n % 16));
    }
    for (int n = 0; n < count; n++) {
      float sum = adds ? *(float*)sums[n] : 0;
      for (int k = 0; k < 16; k++) {
        uint16_t bits = *(uint16_t*)described(right, right_transposed, result_column(n), k);
        sum += rows[n / 2 % 2 * 16 + k] * number(type, bits);
      }
      *(float*)sums[n] = sum;
    }
  });
}
}
