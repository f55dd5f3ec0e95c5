cmake_minimum_required(VERSION 3.20)
project(ternkit_cpu LANGUAGES C)

option(TK_EMULATE "Build every tier on SIMDe, to test those that this processor lacks" OFF)

set(X86_TIERS tiers/avx2.c tiers/avx_vnni.c tiers/avx512.c tiers/avx512_vnni.c tiers/avx512_zen.c)
set(ARM_TIERS tiers/neon.c tiers/neon_dot.c)

add_library(tk SHARED attention.c attention_gradient.c dense.c engine.c gemm.c latents.c matmul_int8.c
                      optimizers.c probe.c rescore.c rows.c run.c stored.c sums.c tiers/portable.c)
set_target_properties(tk PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden PREFIX "" SUFFIX .so)
# Contraction would let the compiler round one formula in two ways in two kernels.
target_compile_options(tk PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno -fwrapv)
target_compile_definitions(tk PRIVATE _FILE_OFFSET_BITS=64)
find_package(Threads REQUIRED)
target_link_libraries(tk PRIVATE Threads::Threads m)

# Only a tier's own file may use its instructions.
if(TK_EMULATE)
  target_sources(tk PRIVATE ${X86_TIERS} ${ARM_TIERS})
  target_compile_definitions(tk PRIVATE TK_EMULATE SIMDE_NO_NATIVE)
  target_compile_options(tk PRIVATE -Wno-psabi)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(tk PRIVATE ${X86_TIERS})
  set(AVX2 -mavx2 -mfma -mf16c -mtune=haswell)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw)
  set_property(SOURCE tiers/avx2.c PROPERTY COMPILE_OPTIONS ${AVX2})
  set_property(SOURCE tiers/avx_vnni.c PROPERTY COMPILE_OPTIONS ${AVX2} -mavxvnni)
  set_property(SOURCE tiers/avx512.c PROPERTY COMPILE_OPTIONS ${AVX512})
  set_property(SOURCE tiers/avx512_vnni.c PROPERTY COMPILE_OPTIONS ${AVX512} -mavx512vnni)
  set_property(SOURCE tiers/avx512_zen.c PROPERTY COMPILE_OPTIONS ${AVX512} -mavx512vnni -mavx512vbmi)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  target_sources(tk PRIVATE ${ARM_TIERS})
  set_property(SOURCE tiers/neon_dot.c PROPERTY COMPILE_OPTIONS -march=armv8.2-a+dotprod)
endif()

install(TARGETS tk LIBRARY DESTINATION ternkit_cpu)
install(FILES tk.h DESTINATION ternkit_cpu)
