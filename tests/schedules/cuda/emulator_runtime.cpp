// Runs the threads of a grid as coroutines, and checks every access that they make.
// The kernels are compiled with -fsanitize=thread, and the hooks that it calls are defined here.
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

#include "emulated_ptx.h"

namespace {
const int MOST_THREADS = 1024, WARP = 32, SEVERAL = -1;
const long STACK = 256 << 10;
enum State { RUNNABLE, AT_BARRIER, AT_SHUFFLE, DONE };
enum Kind { INPUT, GLOBAL, SHARED };
enum Action { READ, WRITE, ATOMIC };

// A phase is the time between two barriers of one block. Phases only ever count up.
struct Visit { long first_phase, last_phase; int thread; };
struct Cell { Visit by[3]; bool written; };
struct Region { char* start; long size, itemsize; Kind kind; Cell* cells; };
struct Thread { jmp_buf context; State state; int line; uint64_t sent, received; bool started; };

Region regions[4096];
Thread threads[MOST_THREADS];
int region_count, current;
long block, phase, launch_phase, block_phase;
char* stacks = (char*)malloc(MOST_THREADS * STACK);
alignas(1024) char dynamic_shared[227 << 10];
jmp_buf scheduler, aborted;
const char* error;
void (*kernel)(int64_t*);
int64_t* arguments;

void fail(const char* message) { error = message; _longjmp(aborted, 1); }

void pause(State state) {
  threads[current].state = state;
  if (!_setjmp(threads[current].context)) _longjmp(scheduler, 1);
}

void leave_nothing_running();
void forget_what_runs();

void thread_main() { for (;;) { kernel(arguments); leave_nothing_running(); pause(DONE); } }

void resume(int n) {
  current = n;
  if (_setjmp(scheduler)) return;
  if (threads[n].started) _longjmp(threads[n].context, 1);
  threads[n].started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + n * STACK, 0, STACK};
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

void run_warp(int first, int count) {
  for (;;) {
    int shuffling = 0;
    for (int n = first; n < first + count; n++) {
      resume(n);
      shuffling += threads[n].state == AT_SHUFFLE;
    }
    if (!shuffling) return;
    if (shuffling < WARP) fail("only part of a warp reaches a shuffle");
    for (int n = first; n < first + count; n++) threads[n].received = threads[n ^ threads[n].line].sent;
  }
}

void run_block(int size) {
  block_phase = ++phase;
  forget_what_runs();
  for (int n = 0; n < region_count; n++)
    if (regions[n].kind == SHARED) {
      memset(regions[n].cells, 0, regions[n].size / regions[n].itemsize * sizeof(Cell));
      memset(regions[n].start, 0xff, regions[n].size);
    }
  for (;; phase++) {
    for (int first = 0; first < size; first += WARP)
      run_warp(first, size - first < WARP ? size - first : WARP);
    for (int n = 0; n < size; n++)
      if (threads[n].state != threads[0].state || (threads[n].state != DONE && threads[n].line != threads[0].line))
        fail("only part of a block reaches a barrier");
    if (threads[0].state == DONE) return;
  }
}

bool races(const Visit& visit) {
  if (visit.last_phase < launch_phase) return false;
  return visit.first_phase < block_phase || (visit.last_phase == phase && visit.thread != current);
}

void visit(void* address, long size, Action action) {
#ifdef UNCHECKED
  return;
#endif
  char* at = (char*)address;
  if (at >= stacks && at < stacks + MOST_THREADS * STACK) return;
  Region* region = regions;
  while (region < regions + region_count && (at < region->start || at + size > region->start + region->size)) region++;
  if (region == regions + region_count) fail("an access is out of bounds");
  if ((uintptr_t)at % size) fail("an access is misaligned");
  if (region->kind == INPUT) {
    if (action != READ) fail("an input is written");
    return;
  }
  bool written = false;  // a vector may carry elements that nobody wants
  Cell* cell = region->cells + (at - region->start) / region->itemsize;
  for (long n = 0; n < size; n += region->itemsize, cell++) {
    for (int other = READ; other <= ATOMIC; other++)
      if ((other != action || action == WRITE) && races(cell->by[other])) fail("two threads race");
    Visit& mine = cell->by[action];
    int thread = mine.last_phase == phase && mine.thread != current ? SEVERAL : current;
    mine = {mine.last_phase < launch_phase ? phase : mine.first_phase, phase, thread};
    written |= cell->written |= action == WRITE;
  }
  if (!written) fail("memory is read before it is written");
}

Region* find(void* start) {
  for (int n = 0; n < region_count; n++) if (regions[n].start == start) return regions + n;
  return nullptr;
}
}  // namespace

extern "C" {
int64_t emulator_thread() { return current; }
void* emulator_dynamic_shared() { return dynamic_shared; }
int64_t emulator_block() { return block; }
void emulator_require(bool condition, const char* message) { if (!condition) fail(message); }
void emulator_barrier(int line) { threads[current].line = line; pause(AT_BARRIER); }
void emulator_atomic(void* address, long size) { visit(address, size, ATOMIC); }

uint64_t emulator_shuffle(uint64_t bits, int distance) {
  threads[current].sent = bits;
  threads[current].line = distance;
  pause(AT_SHUFFLE);
  return threads[current].received;
}

void emulator_declare(void* start, long size, long itemsize, Kind kind) {
  Cell* cells = kind == INPUT ? nullptr : (Cell*)calloc(size / itemsize + 1, sizeof(Cell));
  regions[region_count++] = {(char*)start, size, itemsize, kind, cells};
}

void emulator_declare_shared(void* start, long size, long itemsize) {
  if (find(start)) return;
  emulator_declare(start, size, itemsize, SHARED);
  memset(start, 0xff, size);
}

// Forgets a region, and returns how many of its elements were never written.
long emulator_forget(void* start) {
  Region* region = find(start);
  long unwritten = 0;
  for (long n = 0; region->cells && n < region->size / region->itemsize; n++) unwritten += !region->cells[n].written;
  free(region->cells);
  *region = regions[--region_count];
  return unwritten;
}

void* emulator_allocate(int, int, uint64_t size, int, int bits) {
  void* start = memset(aligned_alloc(256, size / 256 * 256 + 4096), 0xff, size);
  emulator_declare(start, size, (bits + 7) / 8, GLOBAL);
  return start;
}

int emulator_free(int, int, void* start) { emulator_forget(start); free(start); return 0; }

const char* emulator_launch(void (*entry)(int64_t*), int64_t* values, long blocks, int size, long shared) {
  if (blocks < 1 || blocks > INT32_MAX || size < 1 || size > MOST_THREADS) return "an invalid grid";
  if (shared > (long)sizeof dynamic_shared) return "too much shared memory";
  if (shared) emulator_declare_shared(dynamic_shared, shared, 4);
  kernel = entry, arguments = values, error = nullptr, launch_phase = ++phase;
  if (_setjmp(aborted)) for (Thread& thread : threads) thread.started = false;
  else for (block = 0; block < blocks; block++) run_block(size);
  for (int n = region_count - 1; n >= 0; n--) if (regions[n].kind == SHARED) emulator_forget(regions[n].start);
  return error;
}

#define HOOKS(size) \
  void __tsan_read##size(void* address) { visit(address, size, READ); } \
  void __tsan_write##size(void* address) { visit(address, size, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, long size) { visit(address, size, READ); }
void __tsan_write_range(void* address, long size) { visit(address, size, WRITE); }
void __tsan_init() {}
}

#include "emulated_ptx.cpp"
