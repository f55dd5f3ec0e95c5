cmake_minimum_required(VERSION 3.20)

# The kernels need vector types, which MSVC lacks and MinGW's GCC misaligns. So on Windows pip fetches Zig's Clang.
if(SKBUILD AND CMAKE_HOST_WIN32 AND NOT DEFINED CMAKE_C_COMPILER AND NOT DEFINED ENV{CC})
  set(CMAKE_C_COMPILER ${Python_EXECUTABLE} -m ziglang cc -target x86_64-windows-gnu)
endif()
project(ternkit_cpu LANGUAGES C)
if(WIN32 AND (CMAKE_C_SIMULATE_ID OR NOT CMAKE_C_COMPILER_ID STREQUAL Clang))
  message(FATAL_ERROR "On Windows the kernels need a Clang for MinGW, not ${CMAKE_C_COMPILER}; unset CC to use Zig's.")
endif()

option(TK_EMULATE "Build every tier on SIMDe, to test those that this processor lacks" OFF)
option(TK_PORTABLE_ONLY "Build only the tier that needs no intrinsics" OFF)
set(TK_SANITIZE "" CACHE STRING "A value for GCC's -fsanitize; tests/helpers/sanitizing.py sets it")

set(DRIVERS attention.c attention_gradient.c bitfields.c causal_conv.c convolution.c delta.c delta_gradient.c dense.c
            engine.c experts.c gemm.c latents.c matmul_int8.c memory.c merge.c optimizers.c orders.c probe.c
            ranks.c rescore.c routing.c rows.c run.c screened.c sparse.c stored.c sums.c)
set(X86_TIERS tiers/avx2.c tiers/avx_vnni.c tiers/avx512.c tiers/avx512_vnni.c tiers/avx512_zen.c tiers/amx.c)
set(ARM_TIERS tiers/neon.c tiers/neon_dot.c tiers/neon_i8mm.c)

add_library(tk SHARED ${DRIVERS} tiers/portable.c)
set_target_properties(tk PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden PREFIX "")
# Tasks of one type share their parameters, used or not.
target_compile_options(tk PRIVATE -Wall -Wextra -Wno-unused-parameter)
# Contraction would let the compiler round one formula in two ways in two kernels.
target_compile_options(tk PRIVATE -ffp-contract=off -fno-math-errno -fwrapv)
target_compile_definitions(tk PRIVATE _FILE_OFFSET_BITS=64)
if(NOT WIN32)
  set_target_properties(tk PROPERTIES SUFFIX .so)
  find_package(Threads REQUIRED)
  target_link_libraries(tk PRIVATE Threads::Threads m)
endif()

# The compiler knows its target; CMAKE_SYSTEM_PROCESSOR may name the host's.
include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" TK_X86)
check_symbol_exists(__aarch64__ "" TK_ARM)

# Only a tier's own file may use its instructions.
if(TK_EMULATE)
  target_sources(tk PRIVATE ${X86_TIERS} ${ARM_TIERS})
  target_compile_definitions(tk PRIVATE TK_X86_TIERS TK_ARM_TIERS TK_EMULATE SIMDE_NO_NATIVE)
  target_compile_options(tk PRIVATE -Wno-psabi)
elseif(TK_X86 AND NOT TK_PORTABLE_ONLY)
  target_sources(tk PRIVATE ${X86_TIERS})
  target_compile_definitions(tk PRIVATE TK_X86_TIERS)
  set(AVX2 -mavx2 -mfma -mf16c -mtune=haswell)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw)
  set_property(SOURCE tiers/avx2.c PROPERTY COMPILE_OPTIONS ${AVX2})
  set_property(SOURCE tiers/avx_vnni.c PROPERTY COMPILE_OPTIONS ${AVX2} -mavxvnni)
  set_property(SOURCE tiers/avx512.c PROPERTY COMPILE_OPTIONS ${AVX512})
  set_property(SOURCE tiers/avx512_vnni.c tiers/amx.c PROPERTY COMPILE_OPTIONS ${AVX512} -mavx512vnni)
  set_property(SOURCE tiers/avx512_zen.c PROPERTY COMPILE_OPTIONS ${AVX512} -mavx512vnni -mavx512vbmi)
elseif(TK_ARM AND NOT TK_PORTABLE_ONLY)
  target_sources(tk PRIVATE ${ARM_TIERS})
  target_compile_definitions(tk PRIVATE TK_ARM_TIERS)
  if(NOT APPLE) # whose baseline has them
    set_property(SOURCE tiers/neon_dot.c PROPERTY COMPILE_OPTIONS -march=armv8.2-a+dotprod)
  endif()
  set_property(SOURCE tiers/neon_i8mm.c PROPERTY COMPILE_OPTIONS -march=armv8.2-a+dotprod+i8mm)
endif()

if(TK_SANITIZE)
  target_compile_options(tk PRIVATE -fsanitize=${TK_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(tk PRIVATE -fsanitize=${TK_SANITIZE})
  target_compile_definitions(tk PRIVATE TASK_CYCLES=300)
  # A kernel's sums wrap on purpose. A driver's sizes and offsets never may.
  set_property(SOURCE ${DRIVERS} PROPERTY COMPILE_OPTIONS -fno-wrapv)
endif()

install(TARGETS tk LIBRARY DESTINATION ternkit_cpu RUNTIME DESTINATION ternkit_cpu)
install(FILES tk.h DESTINATION ternkit_cpu)
