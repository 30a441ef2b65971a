// STREAM's four kernels, with one thread for each element.
#pragma once

#include "launch.h"

constexpr double SCALAR = 0.4;

__global__ void copy(const double *a, double *c) { c[element()] = a[element()]; }

__global__ void mul(double *b, const double *c) { b[element()] = SCALAR * c[element()]; }

__global__ void add(const double *a, const double *b, double *c) {
    c[element()] = a[element()] + b[element()];
}

__global__ void triad(double *a, const double *b, const double *c) {
    a[element()] = b[element()] + SCALAR * c[element()];
}
