tessera_target(tessera_intercept LAYER PCH core SOURCES intercept/*.cpp)
tessera_target(tessera_zero LAYER PCH core SOURCES *.cpp comm/*.cpp
               LINK tessera_intercept tessera_offload)
if(TESSERA_HAVE_NCCL)
  target_link_libraries(tessera_zero PRIVATE LibTorch::nccl)
endif()
