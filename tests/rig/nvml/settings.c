/* Settings that monitors print, and readings that never change here. */
#include "call.h"

#define PCIE_WINDOW (SECOND / 50)
#define SETTING(name, value) \
    API name(device d, u32 *out) { ENTER(d, WHOLE_GPU, out); return *out = (value), OK; }
#define ABSENT(name) \
    API name(device d) { ENTER(d, ANY_DEVICE, true); return NOT_SUPPORTED; }

SETTING(nvmlDeviceGetPowerManagementLimit, 1000 * c.gpu->power_limit)
SETTING(nvmlDeviceGetPowerManagementDefaultLimit, 1000 * c.gpu->power_limit)
SETTING(nvmlDeviceGetEnforcedPowerLimit, 1000 * c.gpu->power_limit)
SETTING(nvmlDeviceGetPersistenceMode, 1)
SETTING(nvmlDeviceGetPerformanceState, 0)
SETTING(nvmlDeviceGetComputeMode, 0)
SETTING(nvmlDeviceGetDisplayActive, 0)
SETTING(nvmlDeviceGetDisplayMode, 0)
SETTING(nvmlDeviceGetAccountingMode, 0)
SETTING(nvmlDeviceGetPcieReplayCounter, 0)
ABSENT(nvmlDeviceGetFanSpeed)
ABSENT(nvmlDeviceGetDriverModel)
ABSENT(nvmlDeviceGetDriverModel_v2)
ABSENT(nvmlDeviceGetAccountingPids)
ABSENT(nvmlDeviceGetAccountingStats)

API nvmlDeviceGetPowerManagementLimitConstraints(device d, u32 *least, u32 *most)
{
    ENTER(d, WHOLE_GPU, least && most);
    *most = 1000 * c.gpu->power_limit, *least = *most / 4;
    return OK;
}

API nvmlDeviceGetEccMode(device d, u32 *current, u32 *pending)
{
    ENTER(d, WHOLE_GPU, current && pending);
    *current = *pending = 1;
    return OK;
}

API nvmlDeviceGetPcieThroughput(device d, u32 direction, u32 *out)
{
    ENTER(d, UNSPLIT_GPU, out && direction < 2);
    *out = 0;
    return call_sleep(PCIE_WINDOW);
}
