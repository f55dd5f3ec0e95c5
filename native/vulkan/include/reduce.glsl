// Sums and maxima over a workgroup of any size, for subgroups of any size. Every thread must call them.

#extension GL_KHR_shader_subgroup_arithmetic : require

shared uint of_subgroup[gl_WorkGroupSize.x];

void share(uint bits) {
  barrier();  // the last reduction has been read
  if (subgroupElect()) of_subgroup[gl_SubgroupID] = bits;
  barrier();
}

float group_sum(float value) {
  share(floatBitsToUint(subgroupAdd(value)));
  precise float sum = 0;
  for (uint i = 0; i < gl_NumSubgroups; i++) sum += uintBitsToFloat(of_subgroup[i]);
  return sum;
}

float group_max(float value) {
  share(floatBitsToUint(subgroupMax(value)));
  for (uint i = 0; i < gl_NumSubgroups; i++) value = max(value, uintBitsToFloat(of_subgroup[i]));
  return value;
}

uint group_max(uint value) {
  share(subgroupMax(value));
  for (uint i = 0; i < gl_NumSubgroups; i++) value = max(value, of_subgroup[i]);
  return value;
}
