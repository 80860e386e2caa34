tessera_target(tessera_intercept LAYER PCH core SOURCES intercept/*.cpp)
tessera_target(tessera_zero LAYER PCH core SOURCES *.cpp comm/*.cpp comm/backends/*.cpp
               LINK tessera_intercept tessera_offload)

option(TESSERA_NCCL "Let GPUs use NCCL" ON)
target_compile_definitions(tessera_zero PRIVATE TESSERA_NCCL=$<BOOL:${TESSERA_NCCL}>)
