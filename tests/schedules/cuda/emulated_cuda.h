// Just enough of CUDA for g++ to compile the generated kernels. See cuda_emulator.py.
#include <stdint.h>

#include "emulated_ptx.h"

#define __global__
#define __launch_bounds__(...)
#define threadIdx (emulator_thread())
#define blockIdx (emulator_block())
#define __syncthreads() emulator_barrier(__LINE__)
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")
#define __trap() emulator_require(false, "a trap")
#define __float2half_rn(x) ((half)(x))

typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;
typedef _Float16 half;
struct nv_bfloat16 { ushort bits; };  // kernels only move it, and take its bits
struct Index { int64_t x; };

#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);
extern "C" {
Index emulator_thread();
Index emulator_block();
void* emulator_dynamic_shared();
void emulator_barrier(int line);
uint64_t emulator_shuffle(uint64_t bits, int distance);
void emulator_atomic(void* address, long size);
void emulator_declare_shared(void* start, long size, long itemsize);
void emulator_require(bool condition, const char* message);
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sqrt)
UNARY(erf) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh)
UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(fabs) UNARY(floor)
UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(nearbyint)
BINARY(atan2) BINARY(pow) BINARY(hypot) BINARY(copysign) BINARY(nextafter) BINARY(fmod)
}
inline uint tvm_builtin_cuda_cvta_generic_to_shared(void*) { return DYNAMIC_START; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double __longlong_as_double(int64_t bits) { return __builtin_bit_cast(double, bits); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }

// The hooks see what an assignment operator stores, but not what a call returns into memory.
#define VECTOR(name, T, lanes, ...) \
  struct alignas(lanes * sizeof(T)) name##lanes { \
    T __VA_ARGS__; \
    void operator=(const name##lanes& other) { \
      typedef T Whole __attribute__((vector_size(lanes * sizeof(T)))); \
      *(Whole*)this = *(const Whole*)&other; \
    } \
  };
#define PAIR(name, T) VECTOR(name, T, 2, x, y) \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }
#define QUAD(name, T) PAIR(name, T) VECTOR(name, T, 4, x, y, z, w) \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
QUAD(float, float) QUAD(int, int) QUAD(uint, uint) QUAD(ushort, ushort) QUAD(short, short)
QUAD(half, half) PAIR(double, double) PAIR(longlong, int64_t) PAIR(ulonglong, uint64_t)

template <class T> T __shfl_xor_sync(uint lanes, T value, int distance) {
  emulator_require(lanes == 0xffffffff && distance < 32, "a shuffle leaves its warp");
  union { uint64_t bits; T value; } word = {0};
  word.value = value;
  word.bits = emulator_shuffle(word.bits, distance);
  return word.value;
}

template <class T, class U> __attribute__((no_sanitize_thread)) T atomicAdd(T* address, U value) {
  emulator_atomic(address, sizeof(T));
  return *address += value;
}
