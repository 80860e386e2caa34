tessera_test(host_test SOURCES *.cpp LINK tessera_host)
