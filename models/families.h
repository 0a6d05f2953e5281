// The one table of model families. A row names a folder of models/ and the namespace in it, which
// defines `const Family& Description()` in description.cc and `MakeModel` in model.cc.

#pragma once

#define DSV_FOR_EACH_FAMILY(ROW) \
  ROW(wan)                       \
  ROW(hunyuan_video)
