tessera_target(tessera_intercept LAYER PCH core SOURCES intercept/*.cpp)
tessera_target(tessera_zero LAYER PCH core SOURCES *.cpp comm/*.cpp
               LINK tessera_intercept tessera_offload)
