/* The connection manager's part of verbs/resources.h. */
#pragma once

#include "verbs/resources.h"

resource_lister resources_of_ids;
