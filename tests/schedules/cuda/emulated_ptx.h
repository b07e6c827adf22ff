// The PTX instructions that emulated_ptx.cpp carries out. `x` has the addresses of the operands.
#pragma once
#include <stdint.h>

enum Matrix { FLOAT16, BFLOAT16 };
const uint32_t DYNAMIC_START = 1024;  // the shared address of a kernel's dynamic array

extern "C" {
uint32_t ptx_pack(Matrix type, float high, float low);
void ptx_copy(uint32_t to, const void* from, int size, uint32_t read);
void ptx_commit();
void ptx_wait(int pending);
void ptx_ldmatrix(void** x, bool transposed);
void ptx_mma(void** x, int depth, Matrix type);
}
