/* Gradients of six of the race's rows, derived and tuned by hand. Each returns the value and fills in `gradient`. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Visits each pair once, with the coordinates in separate arrays. */
double gravity(const double *points, const double *mass, double *gradient, int64_t n) {
    double x[n], y[n], z[n], gx[n], gy[n], gz[n], total = 0;
    for (int64_t i = 0; i < n; i++) {
        x[i] = points[3 * i], y[i] = points[3 * i + 1], z[i] = points[3 * i + 2];
        gx[i] = gy[i] = gz[i] = 0;
    }
#pragma omp parallel for schedule(static, 8) reduction(+ : total, gx[:n], gy[:n], gz[:n])
    for (int64_t i = 0; i < n; i++) {
        double sum = 0, fx = 0, fy = 0, fz = 0, xi = x[i], yi = y[i], zi = z[i], twice = 2 * mass[i];
#pragma omp simd reduction(+ : sum, fx, fy, fz)
        for (int64_t j = 0; j < i; j++) {
            double dx = xi - x[j], dy = yi - y[j], dz = zi - z[j];
            double inverse = 1 / sqrt(dx * dx + dy * dy + dz * dz + 0.01);
            double energy = twice * mass[j] * inverse, pull = energy * inverse * inverse;
            sum += energy;
            fx += pull * dx, fy += pull * dy, fz += pull * dz;
            gx[j] += pull * dx, gy[j] += pull * dy, gz[j] += pull * dz;
        }
        gx[i] -= fx, gy[i] -= fy, gz[i] -= fz;
        total += sum + mass[i] * mass[i] / sqrt(0.01);
    }
    for (int64_t i = 0; i < n; i++) gradient[3 * i] = gx[i], gradient[3 * i + 1] = gy[i], gradient[3 * i + 2] = gz[i];
    return total;
}

typedef struct {
    double prey, hunters;
} Pair;

static inline Pair plus(Pair y, double h, Pair k) { return (Pair){y.prey + h * k.prey, y.hunters + h * k.hunters}; }

static inline Pair times(double h, Pair k) { return (Pair){h * k.prey, h * k.hunters}; }

static inline Pair slope(const double *r, Pair y) {
    return (Pair){y.prey * (r[0] - r[1] * y.hunters), y.hunters * (r[2] * y.prey - r[3])};
}

/* The cotangent of `y`, given that of its slope. It adds that of the rates to `dr`. */
static inline Pair slope_back(const double *r, Pair y, Pair c, double *dr) {
    double a = c.prey * y.prey, b = c.hunters * y.hunters;
    dr[0] += a, dr[1] -= a * y.hunters, dr[2] += b * y.prey, dr[3] -= b;
    return (Pair){c.prey * (r[0] - r[1] * y.hunters) + b * r[2], c.hunters * (r[2] * y.prey - r[3]) - a * r[1]};
}

/* Keeps the four stages of every step, so the way back computes nothing again. */
double ode_fixed_steps(const double *restrict r, const double *start, double *gradient, int64_t steps) {
    const double h = 0.005;
    Pair stages[steps + 1][4], y = {start[0], start[1]}, c = {0, 0};
    double total = 0, dr[4] = {0};
    for (int64_t n = 0; n < steps; n++) {
        Pair *at = stages[n], k1 = slope(r, at[0] = y);
        Pair k2 = slope(r, at[1] = plus(y, h / 2, k1));
        Pair k3 = slope(r, at[2] = plus(y, h / 2, k2));
        Pair k4 = slope(r, at[3] = plus(y, h, k3));
        y = plus(plus(plus(plus(y, h / 6, k1), h / 3, k2), h / 3, k3), h / 6, k4);
        total += (y.prey - 1) * (y.prey - 1) + (y.hunters - 1) * (y.hunters - 1);
    }
    stages[steps][0] = y;
    for (int64_t n = steps - 1; n >= 0; n--) {
        Pair *at = stages[n];
        c = plus(c, 1.0 / steps, (Pair){stages[n + 1][0].prey - 1, stages[n + 1][0].hunters - 1});
        Pair c4 = slope_back(r, at[3], times(h / 6, c), dr);
        Pair c3 = slope_back(r, at[2], plus(times(h / 3, c), h, c4), dr);
        Pair c2 = slope_back(r, at[1], plus(times(h / 3, c), h / 2, c3), dr);
        Pair c1 = slope_back(r, at[0], plus(times(h / 6, c), h / 2, c2), dr);
        c = plus(plus(plus(plus(c, 1, c4), 1, c3), 1, c2), 1, c1);
    }
    memcpy(gradient, dr, sizeof dr);
    return total / (2 * steps);
}

enum { TILE = 64 }; /* which must divide the length */

/* Horner's rule gives the sum and its slope in one pass, with nothing saved. */
double power_series(const float *x, const float *counts, float *gradient, int64_t n, int64_t terms) {
    double total = 0;
#pragma omp parallel for reduction(+ : total)
    for (int64_t first = 0; first < n; first += TILE) {
        float value[TILE] = {0}, rise[TILE] = {0}, sum = 0;
        for (int64_t k = terms - 1; k >= 0; k--) {
#pragma omp simd
            for (int i = 0; i < TILE; i++) {
                float inner = value[i] + counts[k];
                rise[i] = rise[i] * x[first + i] + inner;
                value[i] = inner * x[first + i];
            }
        }
        for (int i = 0; i < TILE; i++) sum += value[i], gradient[first + i] = rise[i] / n;
        total += sum;
    }
    return total / n;
}

/* One thread, as two would each need a copy of the gradient. */
double spring_mesh(const double *x, const int64_t *first, const int64_t *second, double *gradient, int64_t points,
                   int64_t springs) {
    double total = 0;
    memset(gradient, 0, 3 * points * sizeof *gradient);
    for (int64_t s = 0; s < springs; s++) {
        int64_t a = 3 * first[s], b = 3 * second[s];
        double dx = x[a] - x[b], dy = x[a + 1] - x[b + 1], dz = x[a + 2] - x[b + 2];
        double length = sqrt(dx * dx + dy * dy + dz * dz + 1e-6), pull = 2 - 2 / length;
        total += (length - 1) * (length - 1);
        gradient[a] += pull * dx, gradient[a + 1] += pull * dy, gradient[a + 2] += pull * dz;
        gradient[b] -= pull * dx, gradient[b + 1] -= pull * dy, gradient[b + 2] -= pull * dz;
    }
    return total;
}

enum { ROWS = 16 };

/* Uses each block of rows twice while it is in the nearest cache. */
double logistic_regression(const double *w, const double *x, const double *y, double *gradient, int64_t n, int64_t d) {
    double total = 0;
    memset(gradient, 0, d * sizeof *gradient);
#pragma omp parallel for reduction(+ : total, gradient[:d])
    for (int64_t first = 0; first < n; first += ROWS) {
        int64_t rows = n - first < ROWS ? n - first : ROWS;
        double weight[ROWS];
        for (int64_t i = 0; i < rows; i++) {
            weight[i] = 0;
            for (int64_t j = 0; j < d; j++) weight[i] += x[(first + i) * d + j] * w[j];
        }
#pragma omp simd reduction(+ : total)
        for (int64_t i = 0; i < rows; i++) {
            double odds = exp(-y[first + i] * weight[i]);
            total += log(1 + odds);
            weight[i] = -y[first + i] * odds / (1 + odds) / n;
        }
        for (int64_t i = 0; i < rows; i++) {
#pragma omp simd
            for (int64_t j = 0; j < d; j++) gradient[j] += weight[i] * x[(first + i) * d + j];
        }
    }
    total /= n;
    for (int64_t j = 0; j < d; j++) total += 0.01 * w[j] * w[j], gradient[j] += 0.02 * w[j];
    return total;
}

/* Keeps every state of the string, in memory that the caller provides. The way back is the same wave, run in reverse. */
double wave_equation(const double *speed, const double *start, double *restrict gradient, double *restrict history,
                     int64_t n, int64_t steps) {
    double square[n], cotangents[3][n], pushed[n], total = 0;
    for (int64_t i = 0; i < n; i++) square[i] = (0.5 + speed[i]) * (0.5 + speed[i]), gradient[i] = pushed[i] = 0;
    memcpy(history, start, n * sizeof *start), memcpy(history + n, start, n * sizeof *start);
    for (int64_t t = 1; t < steps; t++) {
        double *before = history + (t - 1) * n, *u = before + n, *after = u + n;
        after[0] = u[0], after[n - 1] = u[n - 1];
#pragma omp simd
        for (int64_t i = 1; i < n - 1; i++) after[i] = 2 * u[i] - before[i] + square[i] * (u[i + 1] - 2 * u[i] + u[i - 1]);
    }
    memset(cotangents, 0, sizeof cotangents);
    for (int64_t t = steps; t >= 1; t--) {
        double *u = history + t * n, *now = cotangents[t % 3], *next = cotangents[(t + 1) % 3];
        double *later = cotangents[(t + 2) % 3];
#pragma omp simd
        for (int64_t i = 1; i < n - 1; i++) {
            pushed[i] = square[i] * next[i];
            gradient[i] += next[i] * (u[i + 1] - 2 * u[i] + u[i - 1]);
        }
#pragma omp simd
        for (int64_t i = 1; i < n - 1; i++) now[i] = 2 * next[i] - later[i] + pushed[i + 1] - 2 * pushed[i] + pushed[i - 1];
        now[n / 2] += 2 * u[n / 2];
        total += u[n / 2] * u[n / 2];
    }
    for (int64_t i = 0; i < n; i++) gradient[i] *= 2 * (0.5 + speed[i]);
    return total;
}
