tessera_test(zero_test PCH torch SOURCES *.cpp LINK tessera_zero tessera_test_support)
