#pragma once

#include "tessera/config.h"
#include "tessera/deferred.h"
#include "tessera/ema.h"
#include "tessera/engine.h"
#include "tessera/error.h"
#include "tessera/recompute.h"
#include "tessera/sync_batch_norm.h"
