// The numbers behind activations.h, for each type. A series is a minimax fit, or for double nearly
// one, with its highest power first. Each is as close as its type can tell.
#pragma once

#include "simd.h"

namespace {

// EXP_SERIES: (e^x - 1) / x, for |x| <= ln(2) / 2.
// LOG_SERIES: 2 atanh(x) / x in powers of x^2, for |x| <= 1/3.
// SINE_SERIES: sin(x) / x in powers of x^2, for |x| <= pi / 2.
// ERF_SERIES: erf(x) / x in powers of x^2, for |x| <= 1/2.
// LN_2_PARTS, PI_PARTS: so short that their products are exact, even with no fused multiply-add.
// That holds for a sine's argument up to FAR_ANGLE.
// e^x is a normal number above EXP_NORMAL, 0 below EXP_ZERO, and infinite above EXP_INFINITE.
// Below -SATURATED it vanishes beside 1.
#if defined(IN_FP64)

constexpr int FRACTION_BITS = 52, EXPONENT_BIAS = 1023;
constexpr Real EXP_NORMAL = -708, EXP_ZERO = -746, EXP_INFINITE = 710, SATURATED = 40;
constexpr Real FAR_ANGLE = 1e6;
constexpr Real LN_2_PARTS[] = {0x1.62e42fefa4p-1, -0x1.8432a1b0e2634p-43};
constexpr Real PI_PARTS[] = {0x1.921fb544p+1, 0x1.0b4611a6p-33, 0x1.3198a2ep-68,
                             0x1.b839a252049c1p-103};
constexpr Real EXP_SERIES[] = {
    2.510042223075492e-8, 2.7620089090497736e-7, 2.7557268371879477e-6, 2.4801521294598158e-5,
    1.984126986312294e-4, 1.388888891721459e-3,  8.333333333330042e-3,  4.166666666662413e-2,
    0.16666666666666669,  0.5000000000000001,    1};
constexpr Real LOG_SERIES[] = {
    0.1616404561194353,  0.08800738486144674, 0.12001072809590713, 0.13314144209654935,
    0.15385570064958623, 0.18181789436132859, 0.22222222717427864, 0.2857142856710876,
    0.40000000000014585, 0.6666666666666666,  2};
constexpr Real SINE_SERIES[] = {
    2.731428986122616e-15,  -7.643969031052769e-13, 1.6058977272815506e-10,
    -2.5052107616384595e-8, 2.755731921915843e-6,   -1.9841269841254955e-4,
    8.333333333333316e-3,   -0.16666666666666666,   1};
constexpr Real ERF_SERIES[] = {
    1.4910186224329937e-6, -1.4863710204655132e-5, 1.2054033933386649e-4,
    -8.548311874375727e-4, 5.223977529323107e-3,   -2.686617064213282e-2,
    0.1128379167095156,    -0.3761263890318375,    1.1283791670955126};
constexpr Real GELU_TANH_SERIES[] = {7.135481627260025e-2, 1.5957691216057308};

// Their ratio, in powers of x^2, is tanh(x) / x for |x| <= ln(2) / 4. It is Pade's approximant.
constexpr Real TANH_TOP[] = {21, 1260, 10395};
constexpr Real TANH_BOTTOM[] = {1, 210, 4725, 10395};

// Their ratio, times e^(-x^2 / 2), is the normal distribution's mass above x, up to TAIL_END.
constexpr Real TAIL_END = 40;
constexpr Real TAIL_TOP[] = {
    2.3354073846195957e-5, 5.119476500633643e-4, 5.293286092806729e-3, 3.318006308486852e-2,
    0.1359303999070788,    0.36573041611901763,  0.6067094452866124,   0.5};
constexpr Real TAIL_BOTTOM[] = {
    5.85399838247468e-5,  1.2832622280161516e-3, 1.3326851351440839e-2,
    8.445305353318286e-2, 0.3538834835572341,    0.9972851642350884,
    1.8362488031812074,   2.0113034513760732,    1};

#else

constexpr int FRACTION_BITS = 23, EXPONENT_BIAS = 127;
constexpr Real EXP_NORMAL = -87, EXP_ZERO = -104, EXP_INFINITE = 89, SATURATED = 20;
constexpr Real FAR_ANGLE = 16384;
constexpr Real LN_2_PARTS[] = {0.693359375f, -2.12194440e-4f};
constexpr Real PI_PARTS[] = {3.140625f, 9.679794311523438e-4f, -3.259629011154175e-7f,
                             1.21541888e-10f};
constexpr Real EXP_SERIES[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1};
constexpr Real LOG_SERIES[] = {0.280122072f, 0.280017644f, 0.400215298f, 0.666664183f, 2};
constexpr Real SINE_SERIES[] = {2.6040193e-6f, -1.98088455e-4f, 8.33305623e-3f, -0.166666597f, 1};
constexpr Real ERF_SERIES[] = {-8.548327e-4f, 5.223978e-3f, -2.686617e-2f,
                               0.1128379f,    -0.3761264f,  1.12837917f};
constexpr Real GELU_TANH_SERIES[] = {7.13548163e-2f, 1.59576912f};

// Their ratio, in powers of x^2, is tanh(x) / x for |x| <= 9.
constexpr Real TANH_TOP[] = {1.34194797e-8f, 2.06610202e-5f, 3.49898147e-3f, 0.133839682f, 1};
constexpr Real TANH_BOTTOM[] = {7.80459061e-7f, 3.29101429e-4f, 2.5890151e-2f, 0.467172891f, 1};

// log2 of the normal distribution's mass above x, up to TAIL_END; and 2^x for |x| <= 1/2.
constexpr Real TAIL_END = 8;
constexpr Real TAIL_POWER[] = {2.42360602e-5f, -6.91794732e-4f, 7.82920606e-3f, -5.30333519e-2f,
                               -0.459039211f,  -1.15112209f,    -1};
constexpr Real TWO_TO_THE[] = {1.32647424e-3f, 9.67151765e-3f, 5.55073358e-2f,
                               0.240222424f,   0.693147004f,   1};

#endif

}  // namespace
